"""The fields of requests and responses, which also define the OpenAPI document."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from mql_tf.config import limits
from mql_tf.config.server import MAX_QUESTIONS_PER_REQUEST

_TIME_HELP = "In seconds or `[hours:]minutes:seconds`."


class AskRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    video_id: str = Field("", description="An uploaded video's id, in place of `video`.")
    question: list[str] = Field(
        min_length=1,
        max_length=MAX_QUESTIONS_PER_REQUEST,
        description="Repeat the field for each question.",
    )
    choices: list[str] = Field(
        [], description="Candidate answers separated by `|`: once, or once per question."
    )
    start: str = Field("", description=_TIME_HELP)
    end: str = Field("", description=_TIME_HELP)
    top: int = Field(5, ge=1, le=100, description="The maximum number of answers per question.")
    explain: bool = Field(False, description="Add the model's input `frames` to each result.")
    locate: bool = Field(False, description="Find the `moments` that each question is about.")
    window: float = Field(
        limits.DEFAULT_WINDOW_SECONDS, ge=1, le=1e6, description="A moment's duration in seconds."
    )
    moments: int = Field(limits.DEFAULT_MOMENT_COUNT, ge=1, le=limits.MAX_MOMENTS_PER_QUESTION)


class Answer(BaseModel):
    answer: str
    probability: float


class Frame(BaseModel):
    time: Annotated[float | None, Field(description="Absent for an image.")] = None
    weight: Annotated[float | None, Field(description="Its share of the attention.")] = None
    image: Annotated[int, Field(description="An index into the response's `images`.")]


class Answers(BaseModel):
    answers: list[Answer]
    abstained: Annotated[bool, Field(description="Whether the best answer is below the threshold.")]
    frames: list[Frame] | None = None


class Moment(Answers):
    start: float
    end: float
    score: Annotated[float, Field(description="The similarity of its frames to the question.")]


class Result(Answers):
    """With `locate`, the answers are those of the best moment."""

    question: str
    moments: list[Moment] | None = None


class AskResponse(BaseModel):
    results: list[Result]
    video_id: str
    model_version: str
    images: Annotated[list[str] | None, Field(description="JPEG data URLs.")] = None


class UploadResponse(BaseModel):
    video_id: str
    duration: float | None


class ModelResponse(BaseModel):
    model: str
    version: str
    max_upload_bytes: int
    max_duration: float


class ErrorResponse(BaseModel):
    error: str

"""Runs concurrent requests' questions through the model together."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from mql_tf.serving.arguments import Query, RankedAnswers
from mql_tf.serving.backend import ServerError
from mql_tf.serving.model_source import AnyAnswerer

_MAX_QUESTIONS_PER_BATCH = 256
_MAX_GAP_SECONDS = 0.005

type _Result = list[RankedAnswers] | Exception


@dataclasses.dataclass(frozen=True)
class _Job:
    query: Query
    options: tuple[AnyAnswerer, int, bool]  # Jobs with equal answerer, `top` and `explain` batch.
    future: asyncio.Future[list[RankedAnswers]]


class Batcher:
    """A batch is the jobs that arrived during the previous one, so a lone request never waits.

    Under load, it also waits briefly for the previous batch's clients to send their next requests.
    They would otherwise split into two groups that alternate, and each pay a call's fixed cost.
    """

    def __init__(self, record_batch_size: Callable[[int], None]) -> None:
        self._record_batch_size = record_batch_size
        self._jobs: collections.deque[_Job] = collections.deque()
        self._executor = ThreadPoolExecutor(1, "batcher")
        self._task: asyncio.Task | None = None
        self._arrival_event = asyncio.Event()

    async def ask(
        self, answerer: AnyAnswerer, query: Query, top: int, explain: bool
    ) -> list[RankedAnswers]:
        future = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(query, (answerer, top, explain), future))
        self._arrival_event.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_until_empty())
        answers: list[RankedAnswers] = await future
        return answers

    async def _run_until_empty(self) -> None:
        while self._jobs:
            batch = self._pop_batch()
            self._record_batch_size(sum(len(job.query.questions) for job in batch))
            results = await asyncio.get_running_loop().run_in_executor(
                self._executor, _answer_queries, [job.query for job in batch], *batch[0].options
            )
            for job, result in zip(batch, results, strict=True):
                if job.future.cancelled():
                    continue
                if isinstance(result, Exception):
                    job.future.set_exception(result)
                else:
                    job.future.set_result(result)
            await self._wait_for_jobs(len(self._jobs) + len(batch))

    async def _wait_for_jobs(self, count: int) -> None:
        """Returns once `count` jobs are queued, or none has arrived for `_MAX_GAP_SECONDS`."""
        with contextlib.suppress(TimeoutError):
            while len(self._jobs) < count:
                self._arrival_event.clear()
                async with asyncio.timeout(_MAX_GAP_SECONDS):
                    await self._arrival_event.wait()

    def _pop_batch(self) -> list[_Job]:
        """Removes the oldest job, and the later ones that can run with it."""
        batch, question_count, options = [], 0, self._jobs[0].options
        for _ in range(len(self._jobs)):
            job = self._jobs.popleft()
            if job.options == options and question_count < _MAX_QUESTIONS_PER_BATCH:
                batch.append(job)
                question_count += len(job.query.questions)
            else:
                self._jobs.append(job)
        return batch


def _answer_queries(
    queries: Sequence[Query], answerer: AnyAnswerer, top: int, explain: bool
) -> list[_Result]:
    """Bisects a batch that raises, so that an invalid query fails only its own request."""
    try:
        return list(answerer.ask_batch(queries, top, explain))
    except Exception as error:
        if len(queries) == 1 or isinstance(error, ServerError):
            return [error] * len(queries)
    halves = queries[: len(queries) // 2], queries[len(queries) // 2 :]
    return [x for half in halves for x in _answer_queries(half, answerer, top, explain)]

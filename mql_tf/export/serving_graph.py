"""The exported graph, which maps dense request tensors to answers and probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.config.limits import MAX_CHOICES_PER_QUESTION, MAX_TOKENS_PER_QUESTION
from mql_tf.data import question_sets
from mql_tf.data.batch import Inputs
from mql_tf.export import manifest, request_validation
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.request_validation import Tensors, validate_lengths
from mql_tf.models import calibration
from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import ModelOutputs
from mql_tf.pretrained import sentence_encoder
from mql_tf.text import companion_ranking, tokenizer
from mql_tf.text.word_vectors import WordVectors


class ServingGraph(tf.Module):
    """Tracks the variables and tables of the signatures that docs/serving.md describes.

    The answering signatures share one `tf.function`, so the model is traced and stored once.
    """

    def __init__(self, model: VideoQaModel, vectors: WordVectors, top: int) -> None:
        super().__init__()
        answers = model.metadata.dataset.answers
        # The lambda prevents tracking of the Keras object: a server needs only the variables.
        self._get_model = lambda: model
        self._model_variables = [variable.value for variable in model.variables]
        self._answers, self._top_k = tf.constant(answers), min(top, len(answers))
        initializer = tf.lookup.KeyValueTensorInitializer(
            list(vectors.row_by_word), np.fromiter(vectors.row_by_word.values(), np.int32)
        )
        self._word_rows = tf.lookup.StaticHashTable(initializer, default_value=0)
        self._word_table = tf.Variable(vectors.table, trainable=False)
        if model.set_size > 1:
            self._sentence_encoder = sentence_encoder.load_sentence_encoder()

    def create_signatures(
        self, export_manifest: ExportManifest
    ) -> dict[str, tf.types.experimental.ConcreteFunction]:
        question_specs = export_manifest.get_input_specs()
        choice_specs = export_manifest.get_choice_specs()
        all_specs, manifest_json = question_specs | choice_specs, export_manifest.to_json()
        compute_outputs = tf.function(self._compute_outputs, [all_specs], autograph=False)

        def trace_signature(specs: dict[str, tf.TensorSpec], function: Callable) -> Any:
            def call_with_shape_checks(**request: tf.Tensor) -> Tensors:
                # A session does not validate its feeds against the signature's shapes.
                inputs = {name: tf.ensure_shape(request[name], specs[name].shape) for name in specs}
                return dict(function(inputs))

            graph_function = tf.function(call_with_shape_checks, autograph=False)
            return graph_function.get_concrete_function(**specs)

        def explain_answers(request: Tensors) -> Tensors:
            shape = tf.concat([tf.shape(request["questions"]), [1]], 0)
            placeholder_choices = {
                name: tf.zeros(tf.concat([shape, spec.shape.as_list()[3:]], 0))
                if spec.dtype.is_floating
                else tf.fill(shape, "-")
                for name, spec in choice_specs.items()
            }
            outputs = compute_outputs(request | placeholder_choices)
            return {name: value for name, value in outputs.items() if "choice" not in name}

        def answer_questions(request: Tensors) -> Tensors:
            outputs = explain_answers(request)
            return {name: outputs[name] for name in ("answers", "probabilities")}

        def rank_choices(request: Tensors) -> Tensors:
            outputs = compute_outputs(request)
            return {"answers": outputs["choices"], "probabilities": outputs["choice_probabilities"]}

        def describe_export(request: Tensors) -> Tensors:
            shape = tf.shape(request["request"])
            descriptions = {"manifest": manifest_json, "model": export_manifest.model}
            return {name: tf.fill(shape, text) for name, text in descriptions.items()}

        def look_up_tokens(request: Tensors) -> Tensors:
            # TF Serving's REST API names the outputs only if there are at least two.
            return {"tokens": request["tokens"], "rows": self._word_rows.lookup(request["tokens"])}

        signatures = {
            manifest.LOOKUP_SIGNATURE: trace_signature(manifest.LOOKUP_SPECS, look_up_tokens),
            manifest.ANSWER_SIGNATURE: trace_signature(question_specs, answer_questions),
            manifest.EXPLAIN_SIGNATURE: trace_signature(question_specs, explain_answers),
            manifest.DESCRIBE_SIGNATURE: trace_signature(manifest.DESCRIBE_SPECS, describe_export),
        }
        if choice_specs:
            signatures[manifest.CHOOSE_SIGNATURE] = trace_signature(all_specs, rank_choices)
        return signatures

    def _compute_outputs(self, request: Tensors) -> Tensors:
        model, questions = self._get_model(), request["questions"]
        with tf.control_dependencies(request_validation.validate_sizes(request)):
            padding_mask = tf.identity(questions) != ""  # [videos, questions]
        question_indices = tf.cast(tf.where(padding_mask), tf.int32)
        tokens = tokenizer.tokenize(tf.gather_nd(questions, question_indices))
        tokens = validate_lengths(tokens, MAX_TOKENS_PER_QUESTION, "tokens")
        frames = _round_to_float16(request["frames"])
        parents = visual_mask = tokens.with_values(tf.zeros_like(tokens.values, tf.int32))
        if model.uses_trees:
            parents, visual_mask = request_validation.parse_trees(
                request["parents"], request["visual"], question_indices, tokens
            )
        sets = self._create_question_sets(tokens, padding_mask, question_indices)
        choice_texts = choices = None
        if "choices" in request:
            choice_texts, choices = self._embed_choices(request, question_indices)
        inputs = Inputs(
            frames=frames,
            regions=_round_to_float16(request.get("regions", frames[:, :, None][:, :, :0])),
            words=self._embed_tokens(tokens),
            visual_mask=visual_mask.with_values(visual_mask.values != 0),
            parents=parents,
            video_indices=question_indices[:, 0],
            sets=sets.sets,
            target_indices=tf.cast(tf.where(sets.target_mask), tf.int32),
            choices=choices,
        )
        if model.uses_states:
            word_states, answer_states = (
                _round_to_float16(tf.gather_nd(request[name], question_indices))
                for name in ("word_states", "answer_states")
            )
            # The client computes the one variant that the model takes at inference.
            inputs = inputs._replace(
                word_states=request_validation.unpad_states(word_states[:, :, None], tokens),
                answer_states=answer_states[:, None],
            )
        outputs = model(inputs, return_outputs=True)
        results = self._rank_answers(outputs, choice_texts)
        results |= {f"{name}_attention": weights for name, weights in outputs.attention.items()}
        if model.set_size > 1:
            member_indices = tf.gather(question_indices[:, 1], tf.maximum(sets.sets, 0))
            results["companions"] = tf.where(sets.sets < 0, -1, member_indices)
        return {name: _scatter_to_grid(rows, padding_mask) for name, rows in results.items()}

    def _rank_answers(self, outputs: ModelOutputs, choice_texts: tf.RaggedTensor | None) -> Tensors:
        smoothing, temperature = self._get_model().metadata.get_calibration(has_choices=False)
        labels, probabilities = calibration.select_top_answers(
            outputs.answer_logits, smoothing, self._top_k, temperature
        )
        results = {"answers": tf.gather(self._answers, labels), "probabilities": probabilities}
        if choice_texts is not None:
            smoothing, temperature = self._get_model().metadata.get_calibration(has_choices=True)
            logits = outputs.choice_logits
            choice_indices, probabilities = calibration.select_top_answers(
                logits, smoothing, tf.shape(logits)[1], temperature
            )
            results["choices"] = tf.gather(choice_texts.to_tensor(""), choice_indices, batch_dims=1)
            results["choice_probabilities"] = probabilities
        return results

    def _embed_tokens(self, tokens: tf.RaggedTensor) -> tf.RaggedTensor:
        rows = self._word_rows.lookup(tokens.values)
        return tokens.with_values(tf.gather(self._word_table, rows))

    def _embed_choices(
        self, request: Tensors, question_indices: tf.Tensor
    ) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Returns each question's choices and their vectors, computed as in `build_dataset`."""
        padded_choices = tf.gather_nd(request["choices"], question_indices)
        choice_texts = tf.ragged.boolean_mask(padded_choices, padded_choices != "")
        choice_texts = validate_lengths(choice_texts, MAX_CHOICES_PER_QUESTION, "choices")
        tokens = tokenizer.tokenize(choice_texts.values)
        word_vectors = tf.cast(self._embed_tokens(tokens), tf.float32)
        word_counts = tf.cast(word_vectors.row_lengths(), tf.float32)[:, None]
        vectors = [tf.math.divide_no_nan(tf.reduce_sum(word_vectors, 1), word_counts)]
        if "choice_embeddings" in request:
            embeddings = tf.gather_nd(request["choice_embeddings"], question_indices)
            vectors.append(tf.boolean_mask(embeddings, padded_choices != ""))
        return choice_texts, choice_texts.with_values(_round_to_float16(tf.concat(vectors, 1)))

    def _create_question_sets(
        self, tokens: tf.RaggedTensor, padding_mask: tf.Tensor, question_indices: tf.Tensor
    ) -> question_sets.QuestionSets:
        """Selects each question's companions from the questions about the same video."""
        set_size, rule = self._get_model().set_size, self._get_model().companion_rule
        flat_indices = tf.range(tf.shape(question_indices)[0])
        companions = flat_indices[:, None][:, :0]
        if set_size > 1:
            vectors = tf.cond(  # Ranking is unnecessary with fewer than two companions.
                tf.shape(padding_mask)[1] > 2,
                lambda: self._sentence_encoder(tokens),
                lambda: tf.ones([tf.size(flat_indices), 1]),
            )
            ranking = companion_ranking.rank_companions(
                _scatter_to_grid(vectors, padding_mask), padding_mask, set_size - 1, rule
            )
            index_grid = _scatter_to_grid(flat_indices, padding_mask)
            companions = tf.gather(index_grid, tf.maximum(ranking, 0), batch_dims=1)
            companions = tf.gather_nd(tf.where(ranking < 0, -1, companions), question_indices)
        return question_sets.create_inference_sets(flat_indices, companions, set_size)


def _scatter_to_grid(rows: tf.Tensor, padding_mask: tf.Tensor) -> tf.Tensor:
    """Scatters `[questions, ...]` to `[videos, questions, ...]`, padding with zeros or ""."""
    flat_mask = tf.reshape(tf.cast(padding_mask, tf.int32), [-1])
    row_indices = tf.reshape(tf.cumsum(flat_mask), tf.shape(padding_mask))
    padded_rows = tf.concat([tf.zeros_like(rows[:1]), rows], 0)
    return tf.gather(padded_rows, tf.where(padding_mask, row_indices, 0))


def _round_to_float16(features: tf.Tensor) -> tf.Tensor:
    """Rounds to the records' dtype, so that serving matches evaluation."""
    return tf.cast(features, tf.float16)

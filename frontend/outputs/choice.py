"""Converts one choice's output tokens to text, and ends the choice at a stop string.

A choice is one of a prompt's `n` completions. `Generation` feeds it the engine's outputs and takes
the accumulated results whenever its reader is ready. However the tokens are grouped, and whenever
they are taken, the pieces join to the same completion.
"""

from headrace.frontend.inputs.job import Job
from headrace.frontend.text.detokenizer import Detokenizer
from headrace.frontend.text.stops import StopScanner
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.scheduler_messages import Output
from headrace.results import Completion, FinishReason, Logprobs, WeightVersionSpan


class Choice:
    """Detokenizes one completion, and buffers its text, tokens and logprobs until `take`."""

    def __init__(self, index: int, job: Job, vocabulary: Vocabulary) -> None:
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._job = job
        self._detokenizer = Detokenizer(vocabulary, job.params.skip_special_tokens, job.context)
        self._scanner = None if job.stops is None else StopScanner(job.stops)
        self._needs_scan = self._scanner is not None  # Whether text goes through `_scan`.
        self._stop_reason: str | int | None = None
        self._token_count = 0
        self._cached_tokens = 0
        self._prompt_logprobs: list[Logprobs] | None = None
        self._prompt_reported = False
        self._weight_versions: tuple[WeightVersionSpan, ...] = ()
        # The buffers that `take` empties.
        self._texts = [job.echo]
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] | None = None if job.sampling.logprobs is None else []

    def receive(self, output: Output) -> None:
        """Adds the tokens of one engine output, and finishes the choice if they end it."""
        tokens, reason = output.token_ids, output.finish_reason
        needs_scan = self._needs_scan
        if not self._token_count:
            self._cached_tokens = output.cached_tokens or self._cached_tokens
            self._prompt_logprobs = output.prompt_logprobs or self._prompt_logprobs
        stop_token = tokens[-1] if reason == "stop" and tokens else None
        hide_stop_token = stop_token is not None and not self._job.params.include_stop_str_in_output
        previous_count = self._token_count
        for token in tokens[:-1] if hide_stop_token else tokens:
            self._token_count += 1
            if not needs_scan:
                self._texts.append(self._detokenizer.push(token))
            elif self._scan(self._detokenizer.push(token)):
                # The engine knows no stop strings, so it may have generated past this one.
                tokens = tokens[: self._token_count - previous_count]
                break
        self._tokens += tokens
        if self._logprobs is not None and output.logprobs:
            self._logprobs += output.logprobs[: len(tokens)]
        if reason is not None and self.finish_reason is None:
            if stop_token in (self._job.params.stop_token_ids or ()):
                self._stop_reason = stop_token
            self.finish("stop" if reason == "stop" else "length")

    def receive_from(self, version: str, output: Output) -> None:
        """Does what `receive` does, and records which weights wrote the output."""
        spans, untaken = self._weight_versions, len(self._tokens)
        self.receive(output)
        if not (output.token_ids or output.prompt_logprobs):
            return
        if not spans or spans[-1].version != version:
            start = spans[-1].end if spans else 0
            spans = self._weight_versions = (*spans, WeightVersionSpan(version, start, start))
        spans[-1].end += len(self._tokens) - untaken

    def finish(self, reason: FinishReason) -> None:
        """Ends the choice, and releases the text that was held back."""
        self.finish_reason = reason
        rest = self._detokenizer.flush()
        if self._scanner is None:
            self._texts.append(rest)
        elif not self._scan(rest):
            self._texts.append(self._scanner.held)

    def take(self) -> Completion:
        """Returns everything that is new since the last call."""
        piece = Completion(
            self._index,
            "".join(self._texts),
            self._tokens,
            self.finish_reason,
            self._stop_reason,
            self._logprobs,
        )
        self._texts, self._tokens = [], []
        if self._logprobs is not None:
            self._logprobs = []
        if not self._prompt_reported:
            self._prompt_reported = True
            self._add_prompt_info(piece)
        if self._weight_versions and self.finish_reason:
            piece.weight_versions = self._weight_versions
        return piece

    def _scan(self, text: str) -> bool:
        """Passes text through the stop strings, and returns whether it ends the choice."""
        scanner = self._scanner
        assert scanner is not None
        stops_enabled = self._token_count > self._job.sampling.min_tokens
        self._texts.append(scanner.push(text, stops_enabled))
        if scanner.match is None:
            return False
        self.finish_reason, self._stop_reason = "stop", scanner.match
        return True

    def _add_prompt_info(self, piece: Completion) -> None:
        """Fills in the fields about the prompt, which only a choice's first piece carries."""
        job, prompt_logprobs = self._job, self._prompt_logprobs or []
        piece.prompt_token_ids = None if job.prompt[0] < 0 else job.prompt
        piece.prompt_tokens = len(job.prompt)
        piece.cached_tokens = self._cached_tokens
        # The first prompt token has no logprob. A choice that was aborted in its prefill has none.
        if job.sampling.prompt_logprobs is not None and len(prompt_logprobs) == len(job.prompt) - 1:
            piece.prompt_logprobs = [None, *prompt_logprobs]
        self._prompt_logprobs = None

"""The one training loop. Real runs and predictions both go through it."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Protocol, SupportsFloat

import torch

from orchestrator.errors import InputError
from orchestrator.parallel.layout import without_all_reduce
from orchestrator.train import randomness
from orchestrator.train.batches import Batch, micro_batches
from orchestrator.train.build import Training
from orchestrator.train.optimizers import learning_rate
from orchestrator.train.workload import call_model


class Observer(Protocol):
    """Is told of every boundary: the monitor in a run, the tracer in a prediction."""

    def begin_step(self, step: int) -> None:
        """A step begins, in phase `data`."""

    def phase(self, name: str) -> None: ...

    def evaluated(self, loss: SupportsFloat) -> None: ...

    def end_step(self, loss: SupportsFloat | None) -> None: ...


class Checkpoints(Protocol):
    def after_step(self, step: int) -> bool:
        """Write a checkpoint if one is due. True means that the run has to stop here."""


Step = Callable[[Training, Observer, int], torch.Tensor | None]


def train_step(training: Training, observer: Observer, step: int) -> torch.Tensor:
    """One optimizer step. Returns its loss, still on the device.

    Each forward is followed by one backward (1F1B), once a pipeline's stage has run its first few forwards.
    """
    spec, optimizer, scaler, layout = training.spec, training.optimizer, training.scaler, training.layout
    learns, stage = spec.mode == "train", layout.stage
    if optimizer:
        optimizer.zero_grad(set_to_none=not layout.sharing.keeps_gradients)
    waiting = micro_batches(next(training.batches), spec.batch_per_rank, spec.accumulate)
    started = collections.deque[tuple[torch.Tensor, Batch]]()
    losses = []
    while waiting or started:
        with contextlib.nullcontext() if len(waiting) <= 1 else without_all_reduce(training.runner):
            if waiting:
                observer.phase("data")
                share, batch = waiting[0][1], (training.feed or training.to_device)(waiting.pop(0)[0])
                with torch.set_grad_enabled(learns), training.autocast():
                    observer.phase("forward")
                    with training.saving():
                        outputs = _forward(training, batch[0])
                    observer.phase("loss")
                    if stage.is_last:
                        end = _scalar(training.workload.loss(outputs, batch[1])) * share
                    else:
                        end = stage.send(outputs)
                    del outputs
                started.append((end, batch))
                del end, batch
            if len(started) > stage.warmup or not waiting or not learns:
                end, batch = started.popleft()
                if learns:
                    observer.phase("backward")
                    _backward(training, end, keep_gradients=bool(waiting or started or not optimizer))
                losses.append(end.detach().float() if stage.is_last else torch.zeros((), device=end.device))
                del end, batch
    stage.finish_sending()
    if optimizer:
        layout.sum_gradients(training.model)
        observer.phase("optimizer")
        if spec.optimizer.clip:
            scaler.unscale_(optimizer)
            layout.clip(training.model, spec.optimizer.clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(spec.optimizer, step, spec.steps)
        scaler.step(optimizer)
        scaler.update()
    return stage.share(sum(losses[1:], losses[0]))


def train(
    training: Training,
    observer: Observer,
    steps: Iterable[int],
    checkpoints: Checkpoints | None = None,
    take_step: Step = train_step,
) -> bool:
    """Run these steps. False means that a warning cut them short, after a checkpoint."""
    every = training.spec.eval.every
    for step in steps:
        observer.begin_step(step)
        loss = take_step(training, observer, step)
        if every and step % every == 0:
            observer.evaluated(evaluate(training, observer))
        must_stop = checkpoints is not None and checkpoints.after_step(step)
        observer.end_step(loss)
        if must_stop:
            return False
    return True


@torch.no_grad()
def evaluate(training: Training, observer: Observer) -> torch.Tensor:
    """This rank's mean loss on the same held-out batches each time. Training goes on as if it had not run."""
    observer.phase("eval")
    if training.feed:
        training.feed.release()
    stage = training.layout.stage
    modes = [(module, module.training) for module in training.runner.modules()]
    random_state = randomness.capture()
    training.runner.eval()
    losses = []
    for batch in itertools.islice(training.eval_batches(), training.spec.eval.batches):
        inputs, targets = training.to_device(batch)
        with training.autocast():
            if stage.is_last:
                losses.append(training.workload.loss(_forward(training, inputs), targets).float().mean())
            else:
                losses.append(stage.send(_forward(training, inputs)).new_zeros((), dtype=torch.float32))
        del batch, inputs, targets
        observer.phase("eval")  # a long evaluation is progress too
    training.runner.train(training.spec.mode == "train")
    for module, was_training in modes:
        module.training = was_training
    if hasattr(training.model, "reshard"):
        training.model.reshard()  # type: ignore[operator]  # FSDP's root waits for a backward otherwise
    randomness.restore(random_state)
    return stage.share(torch.stack(losses).mean())


def _forward(training: Training, inputs: object) -> Any:
    if training.replays_cuda_graphs:
        # Or each compiled block would take itself for a new step, and free the output of the one before.
        torch.compiler.cudagraph_mark_step_begin()
    return call_model(training.runner, inputs)


def _backward(training: Training, end: torch.Tensor, keep_gradients: bool) -> None:
    stage, sharers = training.layout.stage, training.spec.parallel.tensor
    if stage.is_last:
        end = training.scaler.scale(end / sharers if sharers > 1 else end)
    else:
        training.scaler.scale(end.new_zeros(()))  # it starts to keep a scale only once it is asked for it
    # A new gradient lies in its CUDA graph's pool, where the next forward would overwrite it.
    at_risk = keep_gradients and training.replays_cuda_graphs
    fresh = [each for each in training.model.parameters() if each.grad is None] if at_risk else []
    stage.backward(end)
    for parameter in fresh:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def _scalar(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise InputError(f"loss() must return a tensor with one value, but gave {given}; take its mean")
    return loss

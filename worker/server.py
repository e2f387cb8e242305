"""Runs a worker process: loads the model, and then feeds the scheduler's steps to the `Runner`.

Only rank 0 hears the scheduler; the other ranks run the loop in `relay.py`. Steps run, and are
answered, in the order in which they came. A worker outlives its scheduler and keeps its weights.
"""

import gc
import logging
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import zmq
from msgspec.structs import replace

from headrace.config.limits import MAX_DRAFTS
from headrace.config.server_config import ServerConfig
from headrace.ipc.control_messages import RankControl
from headrace.ipc.launcher_messages import ProcessConfig, WorkerLoaded
from headrace.ipc.process import report
from headrace.ipc.rank_messages import Reset
from headrace.ipc.worker_messages import (
    Abandon,
    AwaitMask,
    AwaitTower,
    CompileGrammar,
    Copy,
    Flush,
    Forwarded,
    GrammarCompiled,
    GrammarWork,
    Grow,
    MaskReady,
    Move,
    PoolingRules,
    Step,
    TowerLoaded,
    WorkerReady,
)
from headrace.worker.commands import Commands
from headrace.worker.grammar.compiler import GrammarCompiler
from headrace.worker.pooling.server import serve_pooling
from headrace.worker.ranks import Ranks
from headrace.worker.relay import Followers, follow, update_adapters
from headrace.worker.runner import Runner
from headrace.worker.scheduler_link import Answers, StepLink
from headrace.worker.startup.build import start_runner
from headrace.worker.startup.limits import describe_limits
from headrace.worker.state.capacity import Capacity, choose_device
from headrace.worker.vision.tower import Tower

logger = logging.getLogger(__name__)


@torch.inference_mode()
def serve(process_config: ProcessConfig) -> None:
    """Loads the model, and then runs steps until the launcher stops this process."""
    config = process_config.config
    context = zmq.Context()
    device = choose_device(config, process_config.replica, process_config.rank)
    ranks = None
    if config.tensor_parallel_size > 1 or config.distributed_backend == "nccl":
        ranks = Ranks(process_config, device)
    if process_config.model.pooling:
        return serve_pooling(context, process_config, device, ranks)
    is_rank_0 = process_config.rank == 0
    compiler = GrammarCompiler(process_config.model) if is_rank_0 else None
    draft = process_config.draft_model
    runner, capacity = start_runner(config, process_config.model, compiler, draft, device, ranks)
    gc.collect()
    gc.freeze()  # Walking torch's modules in a full collection would stall a step.
    tower_loading = ThreadPoolExecutor(1).submit(_load_tower, runner.tower)
    commands = Commands(runner, process_config.rank)
    if compiler is None:
        return follow(context, process_config, runner, commands)

    followers = Followers(context, process_config)
    runner.relay = followers.send if ranks else None
    loaded = WorkerLoaded(process_config.replica, process_config.restarts)
    report(process_config.report_address, loaded)
    ready = describe(runner, capacity, config, process_config.restarts)
    _serve_schedulers(
        context, process_config, ready, runner, commands, compiler, followers, tower_loading
    )


def _load_tower(tower: Tower | None) -> TowerLoaded:
    """Loads any vision tower on the calling thread, and holds up the steps as little as it can."""
    if tower is None:
        return TowerLoaded()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # Each time that a step wants the GIL back, it waits this long.
    gc.disable()
    try:
        tower.load()
    except Exception as error:  # Text needs no tower, so the server goes on without it.
        logger.error("the vision tower did not load, so requests with images will fail: %s", error)
        return TowerLoaded(str(error))
    finally:
        gc.freeze()
        gc.enable()
        sys.setswitchinterval(interval)
    return TowerLoaded()


def _serve_schedulers(
    context: zmq.Context[zmq.Socket[bytes]],
    process_config: ProcessConfig,
    ready: WorkerReady,
    runner: Runner,
    commands: Commands,
    compiler: GrammarCompiler,
    followers: Followers,
    tower_loading: Future[TowerLoaded],
) -> None:
    """Runs rank 0's loop, for one scheduler after another."""
    link, answers = StepLink(context, process_config), Answers(context, process_config)

    def reset() -> None:
        # A new scheduler overwrites each row that it uses, so rows need no clearing.
        followers.send(Reset())
        runner.reset()

    for message in link.messages(ready, reset):
        match message:
            case Step() as step:
                link.send_all(runner.run(step))
            case Flush():
                link.send_all(runner.flush())
            case Move() | Copy() | Grow() as transfer:
                runner.transfer(transfer, answers.send)
            case Forwarded(adapter) as forwarded:
                followers.send(forwarded)
                update_adapters(adapter, runner)
            case RankControl() as control:
                followers.send(control)
                commands.run(control, answers.send)
            case AwaitTower():
                tower_loading.add_done_callback(lambda loading: answers.send(loading.result()))
            case work:
                start_grammar_work(work, runner, compiler, answers.send)


def start_grammar_work(
    work: GrammarWork,
    runner: Runner,
    compiler: GrammarCompiler,
    answer: Callable[[GrammarCompiled | MaskReady], None],
) -> None:
    """Passes a scheduler's message to the grammars' threads, any of which may call `answer`."""
    assert runner.grammars is not None
    match work:
        case CompileGrammar(grammar):
            compiler.compile_soon(grammar, answer)
        case AwaitMask(key):
            runner.grammars.slow.when_ready(key, lambda: answer(MaskReady(key)))
        case Abandon(str(grammar)):
            compiler.cancel(grammar)
        case Abandon(int(key)):
            runner.grammars.slow.take(key)


def describe(
    runner: Runner, capacity: Capacity, config: ServerConfig, restarts: int = 0
) -> WorkerReady:
    """Returns the message that tells a scheduler this worker's limits."""
    model, pooler = runner.model, runner.pooler
    return replace(
        describe_limits(capacity, runner.memory.paging, model.device, model.ranks, restarts),
        max_loras=config.max_loras or 0,
        max_drafts=config.num_speculative_tokens or MAX_DRAFTS,
        drafting_tokens=capacity.drafting_tokens,
        tower=runner.tower.limits if runner.tower else None,
        host=runner.host.spec if runner.host else None,
        pooling=PoolingRules(not pooler.all_tokens, generates=True) if pooler else None,
    )

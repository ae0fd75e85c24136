"""`search`: from a data set and a system to a zoo."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from gcodec.compiler import zoo
from gcodec.compiler.arch import InputSpec
from gcodec.compiler.bundle.install import check_free
from gcodec.compiler.costs.bench import Hosts, open_pair
from gcodec.compiler.costs.system import PREDICTOR, CostsFolder
from gcodec.compiler.costs.table import TABLE
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import locked
from gcodec.runtime.inputs.cloud import check_up
from gcodec.search.cosearch.checking import Meter, choose_finalists
from gcodec.search.cosearch.cluster import Workers, open_workers
from gcodec.search.cosearch.exploring import Explorer
from gcodec.search.cosearch.finalists import Finals
from gcodec.search.cosearch.goal import FAILED, Candidate, Goal
from gcodec.search.cosearch.judging import Judge
from gcodec.search.cosearch.outcome import Outcome
from gcodec.search.cosearch.pretraining import pretrain
from gcodec.search.cosearch.problem import Problem, read_problem
from gcodec.search.cosearch.report import REPORT, report_page
from gcodec.search.cosearch.request import (
    FINALISTS,
    MEASUREMENTS,
    STATE,
    Request,
    begin_state,
    check_state,
    forget_state,
)
from gcodec.search.inference import torch_device
from gcodec.search.predictor.ranking import Ranker, open_ranker
from gcodec.search.recipe import make_recipe
from gcodec.search.space import Space
from gcodec.search.telling import Say, Spent
from gcodec.targets.target import misfit

_TRIALS_A_LINE = 100
Show = Callable[[str, float], None]  # is told a stage's name, and how much of it is done


def search(
    data: Any,
    costs: CostsFolder,
    request: Request,
    output: str | os.PathLike[str],
    *,
    space: Space | None = None,
    like: InputSpec | None = None,
    hosts: Hosts | None = Hosts(),
    train: bool = True,
    ray: str | None = None,
    up: str | None = None,
    device: str = "auto",
    restart: bool = False,
    say: Say = print,
    show: Show = lambda *_: None,
    **settings: Any,
) -> Outcome:
    """Writes the zoo, unless `train` is off and some finalist has not been trained. Repeating a call resumes it.

    `data` is a path or a PyG data set. With no `hosts`, nothing is measured. `settings` are the finalists' `Recipe`.
    """
    folder, state, start = Path(output), Path(output, STATE), Spent.now()
    check_up(up)
    torch_device("cpu" if ray and device == "cuda" else device)
    check_free(folder, [zoo.INDEX, REPORT], zoo._LEDGER)
    if not costs.system().power and request.max_energy:
        raise GcodecError(f"the target {costs.device.name} has no [power], so its energy is unknown; add that table")
    hosts = _reachable(costs, hosts, say)
    problem = read_problem(data, space, like, settings, up, say)
    recipe = make_recipe(problem.kind, settings | {"seed": 0})
    ranker = open_ranker(costs, request.nodes or problem.typical_nodes)
    identity = _identity(problem, costs, request) | recipe.model_dump(exclude={"seed"}, exclude_defaults=True)
    with ExitStack() as opened:
        check_state(state, identity, restart)
        workers = opened.enter_context(open_workers(ray))
        state.mkdir(parents=True, exist_ok=True)
        opened.enter_context(locked(state))
        begin_state(state, identity, restart)
        judge = _judge(problem, request, settings, "auto" if ray and device == "cuda" else device, workers, say, show)
        explorer = _explore(problem, ranker, request, judge, say, show)
        spent = start.elapsed().minus(judge.waited).plus(judge.reused)
        try:
            chosen = _finalists(explorer, ranker, request, hosts, state, say)
        except GcodecError:
            if not (state / FINALISTS).exists():  # so that looser constraints need no --restart
                forget_state(state)
            raise
        say(f"The supernet took {judge.supernet_spent}, and the search {spent}")
        finals = Finals(problem, recipe, state / FINALISTS, device)
        untrained = finals.write_untrained(chosen)
        outcome = Outcome(folder, problem, costs, request, explorer.goal, explorer.trials, judge.supernet_spent, spent)
        if untrained and not train:
            return outcome._replace(untrained=untrained)
        finals.train(chosen, workers, say, partial(show, "finalists"))
        outcome = outcome._replace(finalists=[finals.finished(candidate, up) for candidate in chosen])
        zoo.write_zoo(folder, outcome.as_zoo(), outcome.records() | {REPORT: report_page(outcome).encode()})
    return outcome


def _reachable(costs: CostsFolder, hosts: Hosts | None, say: Say) -> Hosts | None:
    """Tried at once, or a wrong host would be found an hour later."""
    if hosts is None:
        return None
    for target, host, side in ((costs.device, hosts.device, "device"), (costs.edge, hosts.edge, "edge")):
        if not host and misfit(target):
            say(f"Finalists will not be measured: this machine cannot run code for {target.name}; see --{side}-host")
            return None
    if hosts.device or hosts.edge:
        with open_pair(costs.device, costs.edge, hosts) as pair:
            pair.require_whole()
    return hosts


def _identity(problem: Problem, costs: CostsFolder, request: Request) -> dict[str, Any]:
    files = [path.read_bytes() for path in (costs.path / TABLE, costs.path / PREDICTOR) if path.is_file()]
    return {
        "data": problem.task.digest(),
        "input": problem.task.architecture.model_dump(include={"input", "labels"}, exclude_defaults=True),
        "space": problem.space.file.model_dump(exclude_defaults=True),
        "system": costs.made.model_dump(),
        "cost table or predictor": hashlib.sha256(b"".join(files)).hexdigest(),
        **request.model_dump(),
    }


def _judge(
    problem: Problem, request: Request, settings: dict[str, Any], device: str, workers: Workers, say: Say, show: Show
) -> Judge:
    arguments = problem, settings, request.supernet_epochs, torch_device(device), say, partial(show, "supernet")
    return Judge(problem.task, lambda: pretrain(*arguments), workers)


def _explore(problem: Problem, ranker: Ranker, request: Request, judge: Judge, say: Say, show: Show) -> Explorer:
    def standing(explorer: Explorer) -> str:
        best = f", best score {explorer.best_score:.4f}" * (explorer.best_score > FAILED)
        return (
            f"{len(explorer.trials):,} trials, of which {explorer.scored:,} met the constraints and were scored{best}"
        )

    def report(explorer: Explorer) -> None:
        show("search", len(explorer.trials) / (request.trials + request.scale_down))
        if len(explorer.trials) % _TRIALS_A_LINE == 0 and len(explorer.trials) < request.trials:
            say(standing(explorer))

    links = tuple(Conditions(rate, request.round_trip) for rate in request.bandwidths)
    goal = Goal(links, request.max_latency, request.max_energy, request.cost_weight)
    explorer = Explorer(problem, ranker, goal, request.strategy, request.seed, judge, report)
    say(f"Searching by the {request.strategy} strategy, with {len(problem.task.validation):,} validation samples")
    explorer.search_operations(request.trials)
    say(f"After the search of operations: {standing(explorer)}")
    explorer.scale_down(request.scale_down, 2 * max(request.finalists, len(links)))
    say(f"After scaling down: {standing(explorer)}")
    return explorer


def _finalists(
    explorer: Explorer, ranker: Ranker, request: Request, hosts: Hosts | None, state: Path, say: Say
) -> list[Candidate]:
    goal, system = explorer.goal, ranker.system
    if hosts is None or goal.unmet(explorer.trials):
        return choose_finalists(goal, explorer.trials, request.finalists, None, say)
    say(f"Measuring finalists on {hosts.device or 'this machine'}, with {hosts.edge or 'this machine'} as the edge")
    with open_pair(system.device, system.edge, hosts) as pair:
        pair.link = system.link
        meter = Meter(pair, goal, state / MEASUREMENTS, system.nodes)
        return choose_finalists(goal, explorer.trials, request.finalists, meter, say)

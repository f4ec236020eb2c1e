"""Answering one chat request: sample in rounds, score, and select."""

import asyncio
from dataclasses import dataclass
from functools import reduce

from prmflow.core.files import Record
from prmflow.domains.domain import Domain
from prmflow.search.stopping import Ballot, next_round, ranked
from prmflow.serving.gateway.ballots import ballots
from prmflow.serving.gateway.policy import Policy
from prmflow.serving.gateway.schemas import ChatError, ChatRequest, Choice, Completion, total_usage
from prmflow.serving.host import Host, Unsplit
from prmflow.serving.metrics import Metrics


@dataclass(frozen=True)
class Gateway:
    policy: Policy
    domain: Domain
    samples: int
    selection: str

    async def complete(self, request: ChatRequest, host: Host, metrics: Metrics) -> Record:
        wanted, limit = self._counts(request)
        rounds, choices, scores, votes = list[Completion](), list[Choice](), list[float | None](), list[Ballot]()
        # At temperature 0 vLLM refuses to give several replies.
        per_request = 1 if request.temperature == 0 else limit
        while (count := max(next_round(votes, limit, self.selection), wanted - len(choices))) > 0:
            count = min(count, per_request)
            if (completion := await self.policy.complete(request.for_policy(count, len(choices)))) is None:
                per_request = 1
                continue
            rounds.append(completion)
            new = completion.choices[:count]  # Some servers ignore `n`, and give one. The next round asks again.
            _count_round(completion, metrics)
            replies = [Unsplit.reply(request.messages, each.readable, request.tools, may_fail=True) for each in new]
            scored = await host.score(replies)
            scores += [each["score"] if each["steps"] else None for each in scored.results]
            choices += new
            votes = await asyncio.to_thread(ballots, choices, scores, self.domain)
        metrics.samples_saved.inc(limit - len(choices))
        metrics.samples_unscored.inc(scores.count(None))

        best, usages = ranked(votes, self.selection)[:wanted], [each.usage for each in rounds if each.usage]
        return rounds[0].model_dump() | {
            "choices": [choices[place].model_dump() | {"index": index} for index, place in enumerate(best)],
            "usage": reduce(total_usage, usages) if len(usages) == len(rounds) else None,
            "prmflow": {
                "version": scored.model.version,
                "samples": len(choices),
                "unscored": scores.count(None),
                "scores": [scores[place] for place in best],
            },
        }

    def _counts(self, request: ChatRequest) -> tuple[int, int]:
        """How many replies to return, and the most to sample."""
        wanted, limit = request.n or 1, request.best_of or self.samples
        for name, count, most in (("best_of", limit, self.samples), ("n", wanted, limit)):
            if count > most:
                raise ChatError(400, f"`{name}` is {count}, and at most {most} replies are sampled. Lower it.", name)
        # At temperature 0, every sample would be the same.
        return wanted, wanted if request.temperature == 0 else limit


def _count_round(completion: Completion, metrics: Metrics) -> None:
    metrics.samples.inc(len(completion.choices))
    for kind in ("prompt", "completion"):
        metrics.tokens.labels(kind).inc((completion.usage or {}).get(f"{kind}_tokens") or 0)

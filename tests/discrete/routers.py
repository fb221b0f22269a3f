"""Top-k routers, and samplers that are given their uniform numbers."""

import functools

import torch

from discrete import Operator

K = 3


def by_topk(scores, k):
    return scores.topk(k).indices


def by_unsorted_topk(scores, k):
    return scores.topk(k, sorted=False).indices


def first_of_the_tied(scores, k):
    return scores.argsort(descending=True, stable=True)[:, :k]


def last_of_the_tied(scores, k):
    return scores.shape[1] - 1 - first_of_the_tied(scores.flip(1), k)


def any_of_the_tied(scores, k):
    order = torch.randperm(scores.shape[1], generator=torch.Generator().manual_seed(3)).to(scores.device)
    return order[first_of_the_tied(scores[:, order], k)]


PICKS = [first_of_the_tied, last_of_the_tied, any_of_the_tied]
WRONG_PICKS = {
    "the last expert is left out": lambda scores, k: by_topk(scores[:, :-1], k),
    "the best is passed over": lambda scores, k: by_topk(scores, k + 1)[:, 1:],
    "an expert is taken twice": lambda scores, k: by_topk(scores, k)[:, [0, *range(k - 1)]],
}


def by_exp2(x):
    powers = ((x - x.amax(1, True)) * 1.4426950408889634).exp2()
    return powers * powers.sum(1, True).reciprocal()


def softmax_first(x, pick=by_topk, softmax=lambda x: x.softmax(1), renormalises=True):
    probabilities = softmax(x)
    ids = pick(probabilities, K)
    weights = probabilities.gather(1, ids)
    return (weights / weights.sum(1, True) if renormalises else weights).float(), ids.int()


def softmax_last(x, pick=by_topk):
    ids = pick(x, K)
    return x.gather(1, ids).softmax(1).float(), ids.int()


def router(reference, finish=lambda weights, ids: (weights, ids)):
    def finished(route, **how):
        return lambda x: finish(*route(x, **how))

    right = [finished(route, pick=pick) for route in (softmax_first, softmax_last) for pick in PICKS]
    right += [finished(softmax_first, softmax=each) for each in (by_exp2, lambda x: x.double().softmax(1))]
    wrong = {name: finished(softmax_first, pick=pick) for name, pick in WRONG_PICKS.items()}
    wrong["no renormalisation"] = finished(softmax_first, renormalises=False)
    return Operator(finished(reference), right, wrong, (24, 16))


def dense(weights, ids):
    return weights.new_zeros(len(ids), 16).scatter(1, ids.long(), weights)


def with_counts(weights, ids):
    return weights, ids, torch.nn.functional.one_hot(ids.long(), 16).sum((0, 1))


def grouped(x, bias, pick=by_unsorted_topk, group_pick=by_unsorted_topk, weighs_bias=False):
    """Keep the best two of four groups by biased scores, and weigh the chosen by their unbiased ones."""
    scores = x.float().sigmoid() + 0.01
    biased = (scores + bias).unflatten(1, (4, -1))
    best = biased.topk(2).values.sum(-1)
    kept = torch.zeros_like(best).scatter(1, group_pick(best, 2), 1.0)
    ids = pick(biased.masked_fill(kept[..., None] == 0, -torch.inf).flatten(1), K)
    return (biased.flatten(1) if weighs_bias else scores).gather(1, ids), ids


def backwards(scores, k):
    return last_of_the_tied(scores, k).flip(1)


def sampled(x, u, softmax=lambda x: x.softmax(1), find=lambda cdf, u: (cdf < u).sum(1)):
    return find(softmax(x.float()).cumsum(1), u).clamp(max=x.shape[1] - 1)


def by_search(cdf, u):
    return torch.searchsorted(cdf, u.to(cdf.dtype), right=True)[:, 0]


def sampler(reference):
    right = [
        sampled,
        functools.partial(sampled, find=by_search),
        functools.partial(sampled, softmax=by_exp2),
        functools.partial(sampled, softmax=lambda x: x.double().softmax(1)),
    ]
    wrong = {
        "the next token": lambda x, u: (sampled(x, u) + 1).clamp(max=x.shape[1] - 1),
        "a wrong temperature": lambda x, u: sampled(x * 1.3, u),
    }
    # These are multiples of 1/20, and so lie on the boundaries of a flat distribution over 20 tokens.
    return Operator(
        reference, right, wrong, (24, 20), lambda rng: [torch.randint(1, 20, (24, 1), generator=rng) / 20]
    )


def nucleus(x, pick=lambda p, k: p.sort(descending=True).indices, softmax=lambda x: x.softmax(1), own=1):
    """The probabilities that top-p keeps, renormalised. With `own` 0, it drops the token that crosses p."""
    probabilities = softmax(x.float())
    order = pick(probabilities, x.shape[1])
    ranked = probabilities.gather(1, order)
    kept = ranked.masked_fill(ranked.cumsum(1) - own * ranked >= 0.7, 0)
    return torch.zeros_like(kept).scatter(1, order, kept / kept.sum(1, True).clamp(min=1e-9)).float()


def from_nucleus(x, u, **how):
    return sampled(x, u, softmax=functools.partial(nucleus, **how))


def top_k_filtered(x, kth=lambda x: x.topk(K).values[:, -1:], keeps=torch.ge):
    return x.masked_fill(~keeps(x, kth(x)), -torch.inf)


NUCLEI = [
    *({"pick": pick} for pick in PICKS),
    {"softmax": by_exp2},
    {"softmax": lambda x: x.double().softmax(1)},
]
ROUTERS = {
    "softmax, then top-k": router(softmax_first),
    "top-k, then softmax": router(softmax_last),
    "routing as a dense matrix": router(softmax_first, dense),
    "routing with counts": router(softmax_first, with_counts),
    "grouped and unsorted": Operator(
        grouped,
        [functools.partial(grouped, pick=pick, group_pick=pick) for pick in (*PICKS, backwards)],
        {
            **{name: functools.partial(grouped, pick=pick) for name, pick in WRONG_PICKS.items()},
            "biased weights": functools.partial(grouped, weighs_bias=True),
            "weights in another order": lambda x, bias: (grouped(x, bias)[0].flip(1), grouped(x, bias)[1]),
        },
        (24, 16),
        lambda rng: [torch.randint(3, (16,), generator=rng) / 4],
    ),
    "arg-max": Operator(
        lambda x: x.argmax(1),
        [lambda x, pick=pick: pick(x, 1)[:, 0] for pick in PICKS],
        {"by magnitude": lambda x: x.abs().argmax(1)},
    ),
    "inverse CDF by counting": sampler(sampled),
    "inverse CDF by search": sampler(functools.partial(sampled, find=by_search)),
    "inverse CDF by a mask": sampler(
        functools.partial(sampled, find=lambda cdf, u: (cdf >= u).int().argmax(1))
    ),
    "top-p": Operator(
        nucleus,
        [functools.partial(nucleus, **how) for how in NUCLEI],
        {"the token that crosses p is dropped": functools.partial(nucleus, own=0)},
        (24, 20),
    ),
    "a sample from top-p": Operator(
        from_nucleus,
        [functools.partial(from_nucleus, **how) for how in NUCLEI],
        {"no cut-off": sampled},
        (24, 20),
        lambda rng: [torch.rand(24, 1, generator=rng)],
    ),
    "a top-k filter": Operator(
        top_k_filtered,
        [functools.partial(top_k_filtered, kth=lambda x: x.sort().values[:, -K, None])],
        {"the k-th is dropped": functools.partial(top_k_filtered, keeps=torch.gt)},
    ),
}

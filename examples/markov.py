"""A task family of your own: in-context Markov chains.

iclscope run grok task=examples/markov.py:Markov train.steps=600
"""

import torch
import torch.nn.functional as F

from iclscope import Layout


class Markov:
    """A task is a Markov chain whose rows are drawn from a Dirichlet prior. A prompt is a walk on
    one chain, and the answer to each state is the next."""

    def __init__(self, states: int = 3, tasks: int = 512, length: int = 32, alpha: float = 0.5):
        self.layout = Layout(vocabulary=states, classes=states, length=length)
        self.states = states
        self.alpha = alpha
        self.prior = torch.distributions.Dirichlet(torch.full((states, states), alpha))
        self.seen = self.prior.sample((tasks,))

    def draw(self, split, size):
        if split == "train":
            chains = self.seen[torch.randint(len(self.seen), (size,))]
        else:
            chains = self.prior.sample((size,))
        walk = [torch.randint(self.states, (size,))]
        for _ in range(self.layout.length):
            walk.append(torch.multinomial(chains[torch.arange(size), walk[-1]], 1)[:, 0])
        states = torch.stack(walk, 1)
        return states[:, :-1], states[:, 1:], chains

    def generalising(self, tokens):
        """The exact Dirichlet predictor: (n(i → j) + α) / (n(i → ·) + states·α)."""
        rows = torch.einsum("bli,blij->blj", *self._counts(tokens)) + self.alpha
        return rows / rows.sum(-1, keepdim=True)

    def memorising(self, tokens):
        """The seen chains' predictions, weighed by how well each explains the walk so far."""
        now, counts = self._counts(tokens)
        weights = torch.einsum("blij,tij->blt", counts, self.seen.log()).softmax(-1)
        return torch.einsum("bli,blij->blj", now, torch.einsum("blt,tij->blij", weights, self.seen))

    def posterior(self, tokens):
        """For `iclscope explain`: the posterior mean of every row, after each token."""
        _, counts = self._counts(tokens)
        return F.normalize(counts + self.alpha, p=1, dim=-1)

    def evidence(self, tokens):
        """For `iclscope explain`: the states that followed earlier visits to the present one."""
        previous = F.pad(tokens, (1, -1), value=-1)
        return (tokens[:, :, None] == previous[:, None, :]).tril()

    def _counts(self, tokens):
        """At each position: its state, one-hot, and how often each transition has been made."""
        now = F.one_hot(tokens, self.states).float()
        moves = now[:, :-1, :, None] * now[:, 1:, None, :]
        return now, F.pad(moves.cumsum(1), (0, 0, 0, 0, 1, 0))

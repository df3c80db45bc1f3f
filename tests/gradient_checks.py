"""Checks of the functions that REINFORCE and PPO share."""

import torch
from helpers import close, holds
from torch.distributions import Categorical, Normal


def gradient(y, x):
    """dy/dx, with each entry of y weighted differently. It is 0 where the graph was cut."""
    holds(isinstance(y, torch.Tensor), "a tensor", type(y).__name__)
    if not y.requires_grad:
        return torch.zeros_like(x)
    weights = torch.arange(1.0, y.numel() + 1).view(y.shape)
    return torch.autograd.grad(y, x, weights, retain_graph=True, materialize_grads=True)[0]


def same_with_gradients(got, expected, **inputs):
    close(got, expected, 1e-5)
    for name, x in inputs.items():
        close(gradient(got, x), gradient(expected, x), 1e-4, f"gradient in {name}")


def check_log_prob(form):
    torch.manual_seed(0)
    for rows, size in [(3, 2), (2, 4)]:
        outputs, log_std = torch.randn(rows, size).requires_grad_(), torch.randn(size)
        actions, choices = torch.randn(rows, size), torch.arange(1, rows + 1) % size
        got = form.log_prob(outputs, log_std.requires_grad_(), actions)
        expected = Normal(outputs, log_std.exp()).log_prob(actions).sum(1)
        same_with_gradients(got, expected, outputs=outputs, log_std=log_std)
        got = form.log_prob(outputs, None, torch.eye(size)[choices])
        same_with_gradients(got, Categorical(logits=outputs).log_prob(choices), outputs=outputs)


def check_log_prob_of_large_logits(form):
    logits = torch.tensor([[500.0, -300.0], [0.0, 200.0]])
    close(form.log_prob(logits, None, torch.tensor([[0.0, 1.0], [0.0, 1.0]])), [-800, 0])


def check_value_loss(form):
    for values, targets, loss, slope in [
        ([1.0, 5.0], [2.0, 8.0], 5, [-1, -3]),
        ([3.0], [1.0], 4, [4]),
    ]:
        values = torch.tensor(values, requires_grad=True)
        close(got := form.value_loss(values, torch.tensor(targets)), loss)
        close(gradient(got, values), slope, what="gradient in values")

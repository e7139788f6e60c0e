import torch
from torch import nn


class Sine(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.up = nn.Linear(hidden_size, 4 * hidden_size)
        self.down = nn.Linear(4 * hidden_size, hidden_size)

    def forward(self, x):
        return self.down(torch.sin(self.up(x)))


def focal(log_probs, targets):
    return -((1 - log_probs.exp()) ** 2) * log_probs


def lion(weight, grad, state, lr, step):
    weight -= lr * state["momentum"].lerp(grad, 0.1).sign()
    state["momentum"].lerp_(grad, 0.01)

"""Products, norms, attention and distances."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from arm.testing.cases.case import Case, integers, trained

torch.manual_seed(0)
X, Y, IMAGE, HEADS = randn(2, 5, 8), randn(2, 5, 8), randn(2, 4, 5, 6), randn(1, 2, 5, 8)
MATRIX, CLOSED = randn(5, 5), torch.ones(5, 5, dtype=torch.bool).tril(-2)


def _attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _with_closed_rows(q, k, mask):
    return [F.scaled_dot_product_attention(q, k, k, m) for m in (mask, CLOSED, torch.where(CLOSED, 0.0, -torch.inf))]


def _core_forms(x):
    """What other operators are in a program that has been through run_decompositions."""
    normal = torch.ops.aten._native_batch_norm_legit(x, None, None, torch.ones(4), torch.ones(4), False, 0.1, 1e-5)[0]
    return normal, torch.ops.aten._safe_softmax(x, 1), torch.ops.aten._unsafe_index(x, [None, torch.tensor([2, 0])])


CASES = [
    Case("linear", nn.Linear(8, 3), X),
    Case("linear_vector", nn.Linear(8, 3, bias=False), randn(8)),
    Case("linear_varying_weights", F.linear, X, randn(3, 8), randn(3)),
    Case("linear_float16", nn.Linear(8, 3).half(), X.half()),
    Case("bilinear_layer", nn.Bilinear(8, 8, 3), X, Y),
    Case("matmul", lambda x, y: (x @ y.mT, x @ y[0].T, x[0] @ y[0, 0], x[0, 0].abs() @ y[0, 0].abs()), X, Y),
    Case("matmul_with_a_constant", lambda x: MATRIX @ x, X),
    Case("mm", lambda x, y: (x.mm(y.T), x.mv(y[0]), x[0].dot(y[0])), X[0], Y[0]),
    Case("matmul_broadcast", torch.matmul, randn(2, 1, 3, 4), randn(3, 4, 2)),
    Case("matmul_of_integers", torch.matmul, integers(-9, 9, 3, 4), integers(-9, 9, 4, 2)),
    Case("addmm", lambda c, x, y: (c.addmm(x[0], y[0].T, beta=2), c.baddbmm(x, y.mT), c.addbmm(x, y.mT)), MATRIX, X, Y),
    Case("einsum", lambda x, y: (torch.einsum("bik,bjk->ij", x, y), x[0, 0].outer(y[0, 0])), X, Y),
    Case("cross", lambda x, y: torch.linalg.cross(x, y), randn(6, 3), randn(6, 3)),
    Case("batch_norm_1d", trained(nn.BatchNorm1d(5)), X),
    Case("batch_norm_2d", trained(nn.BatchNorm2d(4)), IMAGE),
    Case("batch_norm_3d", trained(nn.BatchNorm3d(2)), IMAGE[None]),
    Case("batch_norm_without_statistics", trained(nn.BatchNorm2d(4, track_running_stats=False)), IMAGE),
    Case("instance_norm", trained(nn.InstanceNorm2d(4, affine=True)), IMAGE),
    Case("instance_norm_with_statistics", trained(nn.InstanceNorm1d(5, track_running_stats=True)), X),
    Case("layer_norm", trained(nn.LayerNorm(8)), X),
    Case("layer_norm_of_planes", nn.LayerNorm((5, 6), elementwise_affine=False), IMAGE),
    Case("rms_norm", trained(nn.RMSNorm(8)), X),
    Case("group_norm", trained(nn.GroupNorm(2, 4)), IMAGE),
    Case("local_response_norm", nn.LocalResponseNorm(3, alpha=0.5), IMAGE),
    Case("softmax_2d", nn.Softmax2d(), IMAGE),
    Case("dropouts", nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.Identity(), nn.ReLU()), IMAGE),
    Case("attention", _attention, HEADS, randn(1, 2, 5, 8), randn(1, 2, 5, 8)),
    Case("attention_with_closed_rows", _with_closed_rows, HEADS, randn(1, 2, 5, 8), CLOSED),
    Case("multihead_attention", nn.MultiheadAttention(8, 2, batch_first=True), X, Y, Y + 1),
    Case("transformer_decoder", nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), X, Y),
    Case("lstm", nn.LSTM(8, 6, batch_first=True, bidirectional=True), X),
    Case("gru", nn.GRU(8, 6, 2), X),
    Case("rnn", nn.RNN(8, 6), X),
    Case("rnn_relu", nn.RNN(8, 6, nonlinearity="relu"), X),
    Case("lstm_cell", nn.LSTMCell(8, 6), X[0]),
    Case("gru_cell", nn.GRUCell(8, 6), X[0]),
    Case("rnn_cell", nn.RNNCell(8, 6), X[0]),
    Case("rnn_relu_cell", nn.RNNCell(8, 6, nonlinearity="relu"), X[0]),
    Case("core_forms", _core_forms, IMAGE),
    Case("distances", lambda x, y: (F.cosine_similarity(x, y, -1), F.pairwise_distance(x, y)), X, Y),
    Case("cdist", lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, 1), F.pdist(x[0])), X, Y),
    Case("losses", lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y)), X, Y),
]

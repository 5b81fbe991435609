"""The scaler is the usual one on clean columns, and outliers change nothing but their own cells."""

import pytest
import torch

from pyro_ib.nn.scaling import LIMIT, Standardize


def adapted(x):
    scaler = Standardize(x.shape[1:])
    scaler.adapt(x)
    return scaler


def columns(rows=300):
    flag = (torch.arange(rows) % 5 == 4).float()
    return torch.stack([3 + 0.01 * torch.randn(rows), torch.rand(rows), flag], 1)


def test_clean_columns_get_their_mean_and_standard_deviation():
    x = columns()[:, :2]
    scaled = (x - x.mean(0)) / x.std(0, correction=0)
    torch.testing.assert_close(adapted(x)(x), scaled / (1 + (scaled / LIMIT) ** 2).sqrt(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("cells", "code"), [(3, -9999), (30, -9999), (30, 3e38)])
def test_outliers_are_bounded_and_leave_the_other_cells_alone(cells, code):
    x = columns()
    x[:cells] = code
    scaled = adapted(x)(x)
    torch.testing.assert_close(scaled[cells:], adapted(x[cells:])(x[cells:]))
    torch.testing.assert_close(scaled[:cells].abs(), torch.full((cells, 3), LIMIT))


def test_a_large_offset_is_taken_off_in_float64_outliers_or_not():
    x = columns().double()
    far = x + 1.7e9
    x[:3], far[:3] = -9999, -9999
    far = Standardize([3]).rows(far, [3])
    torch.testing.assert_close(adapted(far)(far), adapted(x)(x), atol=1e-3, rtol=0)


def test_an_image_is_scaled_by_channel_and_passes_gradients():
    images = (torch.randn(20, 2, 4, 4) * torch.tensor([1.0, 100.0])[:, None, None]).requires_grad_()
    scaler = adapted(images)
    torch.testing.assert_close(scaler.scale.flatten(), images.detach().std((0, 2, 3), correction=0))
    assert (torch.autograd.grad(scaler(images).sum(), images)[0] > 0).all()


def test_a_sparse_matrix_keeps_its_zeros_and_loses_an_offset():
    x = columns()[:, [0, 2]]
    x[4, 1] = -9999
    matrix = x.to_sparse()
    scaler = adapted(matrix)
    assert scaler.loc.tolist() == pytest.approx([3, 0], abs=0.01)
    assert scaler.scale.tolist() == pytest.approx([0.01, 0.5], rel=0.2)
    torch.testing.assert_close(scaler.entries(matrix.values(), matrix.indices()[1]), scaler(x)[x != 0])


def test_it_clips_only_if_the_state_that_it_was_given_did():
    x, scaler = 100 * columns(), Standardize([3])
    scaler.load_state_dict(adapted(columns()).state_dict())
    assert scaler(x).abs().max() <= LIMIT
    scaler.load_state_dict(Standardize([3]).state_dict())
    assert scaler(x).equal(x)

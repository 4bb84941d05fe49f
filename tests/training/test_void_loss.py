import torch
import torch.nn.functional as F

from owinca_train.losses import structure_loss


def case():
    torch.manual_seed(0)
    logits, mask, valid = torch.randn(3, 2, 1, 40, 48, dtype=torch.float64)
    return logits.requires_grad_(), (mask > 0).double(), (valid > -0.5).double()


def test_the_loss_is_the_formula_over_the_valid_pixels():
    logits, mask, valid = case()
    box = lambda x: F.avg_pool2d(x, 31, 1, 15)  # noqa: E731
    weight = valid * (1 + 5 * (box(mask * valid) / (1 - box(1 - valid)) - mask).abs())
    total = lambda x: (weight * x).sum((1, 2, 3))  # noqa: E731
    entropy = total(F.binary_cross_entropy_with_logits(logits, mask, reduction="none")) / total(1)
    overlap = total(logits.sigmoid() * mask)
    expected = (entropy + 1 - (overlap + 1) / (total(logits.sigmoid() + mask) - overlap + 1)).mean()
    found = structure_loss([logits], mask, valid)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def test_what_lies_under_void_does_not_matter():
    logits, mask, valid = case()
    other = structure_loss([logits.where(valid > 0, 9)], mask.where(valid > 0, 1 - mask), valid)
    torch.testing.assert_close(other, structure_loss([logits], mask, valid))
    torch.testing.assert_close(structure_loss([logits], mask, valid * 0 + 1), structure_loss([logits], mask))
    nothing = structure_loss([logits], mask, valid * 0)
    assert nothing == 0
    assert not torch.autograd.grad(nothing, logits)[0].any()

"""From a model's soft mask to an outline that follows the photo's edges, at the photo's own size."""

import cv2
import numpy as np

WORKING_SIDE = 512  # the costly steps run on a copy of at most this size
REACH = 1 / 64  # of the longer side: how far the outline may move
FIT_SIDE = 5  # the guided filter's window, in the copy's pixels
FIT_DAMPING = 64.0  # the variance of colour below which a window counts as having no edge

Cores = tuple[np.ndarray, np.ndarray]  # the pixels that stay object, and those that stay background


def sharp_mask(mask: np.ndarray, photo: np.ndarray, threshold: float = 0.5) -> np.ndarray:
    """uint8 probabilities [H, W] and their RGB photo -> 255 on the object, and 0 elsewhere."""
    scale = min(1, WORKING_SIDE / max(mask.shape))
    size = [max(1, round(side * scale)) for side in mask.shape[::-1]]
    small_mask, small_photo = (cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in (mask, photo))
    inside = small_mask > threshold * 255
    if inside.all() or not inside.any():
        return cv2.threshold(mask, threshold * 255, 255, cv2.THRESH_BINARY)[1]
    cores = _core(inside), _core(~inside)
    cut = _graph_cut(inside, cores, small_photo)
    return (cut if scale == 1 else _enlarge(cut, cores, small_photo, photo)).view(np.uint8) * np.uint8(255)


def _core(region: np.ndarray) -> np.ndarray:
    """What lies beyond the outline's reach, and the inner half of thinner parts, so that none vanishes."""
    reach = max(1, round(REACH * max(region.shape)))
    depth = cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return depth > np.minimum(reach, cv2.dilate(depth, np.ones((2 * reach + 1,) * 2)) / 2)


def _graph_cut(inside: np.ndarray, cores: Cores, photo: np.ndarray) -> np.ndarray:
    """GrabCut moves the outline to where the colours change."""
    labels = np.select([*cores, inside], [cv2.GC_FGD, cv2.GC_BGD, cv2.GC_PR_FGD], cv2.GC_PR_BGD)
    labels = labels.astype(np.uint8)
    cv2.setRNGSeed(0)  # for this thread: the colour models start from k-means
    cv2.grabCut(photo, labels, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), 1, cv2.GC_INIT_WITH_MASK)
    return (labels == cv2.GC_FGD) | (labels == cv2.GC_PR_FGD)


def _enlarge(cut: np.ndarray, cores: Cores, small_photo: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """The fast guided filter (He and Sun, 2015), which OpenCV's main package lacks.

    Each window of the small copy fits the cut as a linear function of colour, for use at full size.
    """

    def mean(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x.reshape(*cut.shape, -1), (FIT_SIDE, FIT_SIDE)).reshape(x.shape)

    def full_size(x: np.ndarray) -> np.ndarray:
        return cv2.resize(x.astype(np.float32), photo.shape[1::-1], interpolation=cv2.INTER_LINEAR)

    colour, target = small_photo.astype(float), cut[..., None].astype(float)
    centre = mean(colour)
    spread = mean(colour[..., None] * colour[..., None, :]) - centre[..., None] * centre[..., None, :]
    joint = mean(colour * target) - centre * mean(target)
    slope = np.linalg.solve(spread + FIT_DAMPING * np.eye(3), joint[..., None])[..., 0]
    offset = mean(mean(target) - (slope * centre).sum(2, keepdims=True))
    fitted = full_size(offset[..., 0] + cores[0] - cores[1])  # or the windows would blur specks away
    for channel, weight in enumerate(np.moveaxis(mean(slope), 2, 0)):
        fitted += full_size(weight) * photo[..., channel]
    return fitted > 0.5

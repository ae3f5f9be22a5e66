"""The network layers and fusion rules of the four published thermal and visible methods."""

import cv2
import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rtfuse.errors import InputError
from rtfuse.methods.attention_gan.network import AttentionGenerator, BackProjection, build_patch_discriminator
from rtfuse.methods.common.tiles import Tiling
from rtfuse.methods.common.vgg import Vgg, find_vgg
from rtfuse.methods.latlrr_gan import method as latlrr_gan
from rtfuse.methods.latlrr_gan.network import FeatureFusion, build_discriminator
from rtfuse.methods.nsst_pcnn import method as nsst_pcnn
from rtfuse.methods.nsst_pcnn.network import SiameseNetwork
from rtfuse.methods.rpca_latlrr import method as rpca_latlrr
from rtfuse.methods.rpca_latlrr.network import VggWeighting
from tests.support.vgg import write_vgg


@pytest.fixture(scope="module")
def vgg19(tmp_path_factory):
    return write_vgg(tmp_path_factory.mktemp("vgg"), "vgg19")


def list_convolutions(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def list_channel_counts(module):
    return [(layer.in_channels, layer.out_channels) for layer in list_convolutions(module)]


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@given(st.integers(1, 150), st.integers(1, 150))
def test_tiles_leave_no_seam_and_have_one_size(rows, columns):
    planes, shapes = make_noise(1, rows, columns), set()

    def blur_tile(tile):
        shapes.add(tile.shape[1:])
        return cv2.blur(tile[0], (17, 17))[None]

    tiled = Tiling(unit_px=4, receptive_radius_px=8, max_side_px=48).run_network(blur_tile, planes)
    (shape,) = shapes
    assert all(side <= 48 and side % 4 == 0 for side in shape)
    assert tiled == pytest.approx(Tiling(4, 8, 200).run_network(blur_tile, planes), abs=1e-5)


def test_latlrr_gan_has_the_papers_layers():
    assert list_channel_counts(FeatureFusion(64)) == [(64, 32), (64, 32), (64, 128), (128, 64), (128, 64)]
    discriminator = build_discriminator(224)
    assert [type(layer) for layer in discriminator] == [nn.Conv2d, nn.ReLU] * 3 + [
        nn.Flatten,
        nn.Linear,
        nn.Tanh,
    ]
    assert {(layer.kernel_size, layer.stride) for layer in list_convolutions(discriminator)} == {
        ((3, 3), (2, 2))
    }
    assert discriminator(torch.zeros(3, 1, 224, 224)).shape == (3, 1)


def test_attention_gan_has_the_papers_layers():
    generator = AttentionGenerator()
    assert list_channel_counts(generator.shallow)[0][0] == 6
    input_channels = list_channel_counts(generator.shallow)[-1][1]
    for block in generator.cascade:
        assert list_channel_counts(block.entry)[0][0] == input_channels
        assert [layer.kernel_size for layer in list_convolutions(block.mask)] == [(3, 3), (1, 1), (1, 1)]
        assert block.mask(torch.rand(1, block.width, 4, 4)).sum().item() == pytest.approx(1)
        input_channels += block.width
    discriminator = build_patch_discriminator()
    for _ in range(20):  # each call takes one step of the power iteration
        scores = discriminator(torch.zeros(1, 1, 32, 32))
    assert scores.shape == (1, 1, 4, 4)
    norms = [
        torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item()
        for layer in list_convolutions(discriminator)
    ]
    assert norms == pytest.approx([1] * 8, abs=0.05)


def test_back_projection_follows_equations_7_to_10():
    block, x = BackProjection(4), torch.rand(1, 4, 6, 6)
    up_0 = block.up(x)
    up_1 = block.up_error(block.down(up_0) - x)
    assert up_0.shape == (1, 4, 12, 12)
    assert torch.equal(block(x), block.down_sum(up_0 + up_1))


def test_the_siamese_network_has_the_papers_layers_and_averages_overlapping_patches():
    network, sources = SiameseNetwork(), torch.from_numpy(make_noise(1, 2, 16, 24))
    assert list_channel_counts(network) == [(1, 64), (64, 128), (128, 256), (512, 256), (256, 2)]
    left, right = (network(sources[..., start : start + 16]).mean().item() for start in (0, 8))
    scores = network(sources)[0, 0, 0].detach()
    assert [scores[0], scores[11:13].mean(), scores[23]] == pytest.approx(
        [left, (left + right) / 2, right], abs=abs(left - right) / 20
    )


def test_karhunen_loeve_weights_ignore_eigenvector_signs():
    layer = make_noise(20, 20)
    for sign in (1, -1):
        weights = latlrr_gan.compute_karhunen_loeve_weights(np.stack([3 * layer, sign * layer]))
        assert weights == pytest.approx([0.75, 0.25], abs=1e-5)
    assert list(latlrr_gan.compute_karhunen_loeve_weights(np.zeros((2, 3, 3), np.float32))) == [0.5, 0.5]


def test_base_weight_grows_with_deviation_from_its_mean():
    bases = np.stack([np.full((20, 20), 0.2), np.full((20, 20), 0.4)]).astype(np.float32)
    bases[0, 5, 5] = 1
    fused = rpca_latlrr.fuse_bases(bases)
    assert fused[5, 5] > 0.9 and fused[15, 15] == pytest.approx(0.3, abs=0.01)


def test_low_bands_use_decision_where_similar_and_energy_elsewhere():
    band = make_noise(40, 50)
    for first_weight in (0, 1):
        decision = np.full_like(band, first_weight)
        fused = nsst_pcnn.fuse_low_bands(band, 0.8 * band, decision)
        assert fused == pytest.approx(band if first_weight else 0.8 * band, abs=1e-5)
        assert nsst_pcnn.fuse_low_bands(band, -0.5 * band, decision) == pytest.approx(band, abs=1e-5)


def test_high_bands_come_from_the_source_with_the_detail():
    bands = 0.01 * make_noise(2, 40, 80)
    bands[0, :, :40] *= 100
    bands[1, :, 40:] *= 100
    fused = nsst_pcnn.fuse_high_bands(bands)
    assert np.mean(fused[:, :40] == bands[0, :, :40]) > 0.95 < np.mean(fused[:, 40:] == bands[1, :, 40:])


def test_vgg19_weights_detail_by_the_first_layer_of_each_group(vgg19):
    weighting = VggWeighting(find_vgg(vgg19))
    features = weighting.vgg(torch.zeros(1, 1, 32, 32))
    assert [x.shape[1:3] for x in features] == [(64, 32), (128, 16), (256, 8), (512, 4), (512, 2)]
    assert (weighting.vgg.kind, len(list_convolutions(weighting))) == ("vgg19", 13)
    details = torch.from_numpy(make_noise(1, 2, 32, 32)) / 10
    fused = weighting(details)[0, 0]
    assert (details[0].amin(0) - 1e-6 <= fused).all() and (fused <= details[0].amax(0) + 1e-6).all()


def test_missing_or_invalid_vgg_raises_input_error(vgg19, tmp_path, monkeypatch):
    def raise_offline_error(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_offline_error)
    with pytest.raises(InputError, match=r"cannot download timm/vgg19\.tv_in1k.*or to vgg16"):
        rpca_latlrr.open_method("cpu", None)
    with pytest.raises(InputError, match="a directory that holds"):
        find_vgg(tmp_path)
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(InputError, match="corrupt or is no VGG"):
        Vgg(find_vgg(tmp_path), ["relu1_1"])
    with pytest.raises(InputError, match="vgg19 has no layer relu1_3"):
        Vgg(find_vgg(vgg19), ["relu1_3"])
    with pytest.raises(InputError, match="built on VGG16"):
        latlrr_gan.load_vgg16(vgg19)

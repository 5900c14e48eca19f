"""Tiny random networks of the usual kinds against PyTorch, at sizes other than those of the export."""

import math

import numpy as np
import pytest

from tests.learning.frameworks.torch.oracle import F, Net, assert_converts, floats, nn, tokens, torch

SMALL = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hf():
    return pytest.importorskip("transformers", reason="needs the `lora` extra")


def text(rows, length):
    """Rows that are padded on the right, but for the last, which is padded on the left."""
    mask = (np.arange(length) < length - np.arange(rows)[:, None] % length).astype(np.int64)
    mask[-1] = np.arange(length) >= length // 2
    return {"input_ids": tokens(rows, length) * mask, "attention_mask": mask}


def unet():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU(True)
        )

    def forward(net, x):
        top = net.down(x)
        bottom = net.bottom(F.max_pool2d(top, 2))
        up = net.up(bottom)
        up = F.pad(up, [0, top.size(3) - up.size(3), 0, top.size(2) - up.size(2)])
        smooth = F.interpolate(bottom, top.shape[2:], mode="bilinear")
        return net.head(torch.cat([top, up, smooth], 1))

    up = nn.ConvTranspose2d(6, 2, 2, 2)
    return Net(forward, down=block(1, 4), bottom=block(4, 6), up=up, head=nn.Conv2d(12, 2, 1))


def test_a_unet_takes_images_of_any_size():
    assert_converts(unet(), floats(2, 1, 8, 12), floats(1, 1, 9, 7), unknown=(0, 2, 3))


def test_a_network_over_signals_of_any_length():
    causal = [nn.ConstantPad1d((4, 0), 0), nn.Conv1d(2, 4, 3, dilation=2), nn.BatchNorm1d(4), nn.GELU()]
    module = nn.Sequential(
        *causal, nn.MaxPool1d(2), nn.Conv1d(4, 4, 3, 2, 1, groups=4), nn.AdaptiveAvgPool1d(1)
    )
    assert_converts(module, floats(3, 2, 21), floats(2, 2, 8), unknown=(0, 2))


def test_pooling_over_a_whole_text_of_any_length():
    def forward(net, x):
        return F.max_pool1d(net.conv(x), x.size(2)) / math.sqrt(x.size(2))

    assert_converts(Net(forward, conv=nn.Conv1d(2, 3, 3, padding=1)), floats(3, 2, 7), unknown=(0, 2))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_networks_take_any_length(kind):
    rnn = kind(3, 4, 2, batch_first=True, bidirectional=True)
    module = Net(lambda net, x: net.rnn(net.embed(x))[0][:, -1], embed=nn.Embedding(11, 3), rnn=rnn)
    assert_converts(module, tokens(2, 7), tokens(1, 1), unknown=(0, 1))


def test_pytorchs_transformer_with_masks():
    def forward(net, x):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1]).isinf()
        is_padding, x = torch.arange(x.shape[1]).expand_as(x) > x[:, :1], net.embed(x)
        return net.body(x, x, tgt_mask=causal, src_key_padding_mask=is_padding, tgt_is_causal=True)

    body = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True)
    assert_converts(
        Net(forward, embed=nn.Embedding(11, 8), body=body), tokens(4, 7), tokens(1, 2), unknown=(0, 1)
    )


def resnet(hf):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], layer_type="bottleneck")
    return hf.ResNetForImageClassification(config)


def mobilenet(hf):
    config = hf.MobileNetV1Config(depth_multiplier=0.01, min_depth=4, classifier_dropout_prob=0.0)
    module = hf.MobileNetV1ForImageClassification(config)
    del module.mobilenet_v1.layer[4:]
    module.classifier = nn.Linear(4, 2)
    return module


def efficientnet(hf):
    stages = {"kernel_sizes": [3, 5], "in_channels": [8, 8], "out_channels": [8, 16], "strides": [1, 2]}
    config = hf.EfficientNetConfig(
        **stages,
        num_block_repeats=[1, 2],
        expand_ratios=[1, 2],
        width_coefficient=0.25,
        depth_coefficient=1.0,
        hidden_dim=320,
        dropout_rate=0.0,
        drop_connect_rate=0.0,
    )
    module = hf.EfficientNetForImageClassification(config)
    for layer in module.modules():  # Its own initial values let nothing through.
        getattr(layer, "reset_parameters", lambda: None)()
    return module


def vit(hf):
    return hf.ViTForImageClassification(hf.ViTConfig(**SMALL, **NO_DROPOUT, image_size=24, patch_size=8))


@pytest.mark.parametrize("make", [resnet, mobilenet, efficientnet, vit])
def test_image_models(make, hf):
    assert_converts(make(hf), {"pixel_values": floats(6, 3, 24, 24)})


def bert(hf):
    return hf.BertForMaskedLM(hf.BertConfig(**SMALL, **NO_DROPOUT, vocab_size=11, max_position_embeddings=16))


def gpt2(hf):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    ends = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = hf.GPT2Config(vocab_size=11, n_positions=16, n_embd=8, n_layer=1, n_head=2, **rates, **ends)
    return hf.GPT2ForSequenceClassification(config)


def llama(hf):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, vocab_size=11, num_key_value_heads=1))


@pytest.mark.parametrize("make", [bert, gpt2, llama])
def test_language_models_take_any_length(make, hf):
    assert_converts(make(hf), text(4, 9), text(1, 16), text(2, 1), unknown=(0, 1))

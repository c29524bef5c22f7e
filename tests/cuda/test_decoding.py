"""A decoding loop on GPUs, whose cache stays divided."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support import cuda

WORDS, ROWS = 6000, 7  # Enough for the logits to stay split.


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def forward(self, tokens, cache):
        cache.keys = torch.cat([cache.keys, self.embedding(tokens)], 1)
        return self.head(cache.keys.mean(1))


@torch.no_grad()
def decode(prepare):
    torch.manual_seed(0)
    model = prepare(Decoder().to("cuda", torch.float64))
    cache = SimpleNamespace(keys=torch.zeros(ROWS, 2, 8, dtype=torch.float64, device="cuda"))
    text = torch.randint(WORDS, (ROWS, 1)).cuda()
    for step in range(6):
        logits = model(text[:, -1:], cache)
        new = logits.softmax(1).multinomial(1) if step % 2 else logits.argmax(1)[:, None]
        text = torch.cat([text, new], 1)
        cache.keys = cache.keys[torch.randint(ROWS, (ROWS,)).cuda()]
    return text.tolist(), torch.rand((), device="cuda").item(), type(cache.keys).__name__


@pytest.mark.extra
def test_the_tokens_and_the_next_draw_are_one_process_s():
    def job(strategy):
        expected, result = decode(lambda model: model), decode(strategy.distribute)
        assert result == (*expected[:2], "SplitTensor")

    cuda.run(2, job)


@cuda.only_simulated
@pytest.mark.extra
def test_beams_are_read_once_for_all_of_a_cache_and_again_after_an_edit():
    @torch.no_grad()
    def job(strategy):
        model = strategy.distribute(Decoder().cuda())
        cache = SimpleNamespace(keys=torch.zeros(ROWS, 2, 8, device="cuda"))
        model(torch.arange(ROWS).cuda()[:, None], cache)
        whole, beams = torch.tensor(cache.keys.tolist()), torch.tensor([1, 1, 0, 3, 6, 4, 4]).cuda()
        cache.keys.index_select(0, beams)
        with cuda.counted() as counts:
            again = cache.keys.index_select(0, beams)
        assert counts.syncs == []
        assert again.tolist() == whole[beams.cpu()].tolist()
        beams.copy_(beams.flip(0))
        assert cache.keys.index_select(0, beams).tolist() == whole[beams.cpu()].tolist()

    cuda.run(2, job)

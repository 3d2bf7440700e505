import pytest

import board


@pytest.mark.skipif(
    not (board.INSTALLED.exists() and board.has_programs()), reason="needs the board: make board-install"
)
@pytest.mark.timeout(600)
def test_a_kernel_and_a_model_are_tuned_checked_and_exported_for_aarch64(tmp_path):
    pytest.importorskip("onnxruntime")
    from board_check import check

    assert max(check(tmp_path, 2, 2).values()) < 1e-5

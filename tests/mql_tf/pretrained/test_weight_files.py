import numpy as np
import pytest
from safetensors.numpy import save_file

from mql_tf.errors import MqlError
from mql_tf.pretrained.weight_files import read_float32_tensor


def test_read_float32_tensor(tmp_path):
    path, kernel = tmp_path / "model.safetensors", np.arange(6, dtype=np.float32).reshape(2, 3)
    save_file({"bias": np.ones(3, np.float32), "kernel": kernel}, path)
    np.testing.assert_array_equal(read_float32_tensor(path, "kernel") @ kernel.T, kernel @ kernel.T)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(MqlError, match="is corrupt at kernel"):
        read_float32_tensor(path, "kernel")

import subprocess
import sys


def test_streams_keep_their_bits_when_a_worker_or_a_link_is_cut_off(tiny):
    command = [sys.executable, "-m", "bench.partitions", "--model", tiny, "--tokens", "200", "--no-targets"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "one link is cut" in result.stdout
    assert "; 0 failed or changed" in result.stdout

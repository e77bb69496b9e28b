import itertools
import json
import operator

import pytest

from moesaic.cluster.load.prompts import PromptWriter
from moesaic.cluster.load.traces import read_trace
from moesaic.cluster.load.workloads import Shape
from moesaic.protos.errors import ConfigError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST, SECOND = "2024-03-01 23:59:59.7500000,1200,10\n", "2024-03-02 00:00:01.0000000,30,0\n"
AZURE = HEADER + FIRST + SECOND


def mooncake(timestamp=0, input_length=1000, output_length=5, **more):
    return json.dumps({"timestamp": timestamp, "input_length": input_length, "output_length": output_length} | more)


@pytest.fixture
def read(tmp_path):
    def read(content, limit=None):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", limit)

    return read


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        "My trace\n\n" + AZURE.replace(",", " , ").replace("ContextTokens", "context tokens"),
        HEADER + SECOND + "\n\ufeff" + HEADER + FIRST.strip(),
        '"GeneratedTokens","id","TIMESTAMP","ContextTokens"\n10.0,"a,b",2024-03-02T00:59:59.75+01:00,1200\n'
        "0,c,2024-03-02T00:00:01Z,30\n",
        f"{mooncake(5000, 1200, 10)}\r\n\r\n{mooncake(6250.0, 30, 0)}".encode("utf-8-sig"),
    ],
)
def test_a_trace_gives_the_same_requests_however_it_was_saved(read, content):
    assert read(content) == ([0, 1.25], [Shape(1200, 10), Shape(30, 1)])


def test_a_limit_leaves_the_rest_of_the_file_unread(read):
    assert read(HEADER + FIRST + "junk", limit=1) == ([0], [Shape(1200, 10)])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "must be a CSV file with the columns"),
        (HEADER, "has no requests"),
        (FIRST, "must be a CSV file with the columns"),
        (HEADER + "59:59.8,1200,10", r"line 2: TIMESTAMP .* not '59:59.8'; a spreadsheet"),
        (HEADER + "2024-03-01 23:59,1200,10", "line 2: TIMESTAMP"),
        (AZURE.replace("1200", "1.200"), "line 2: ContextTokens must be a whole number"),
        (AZURE.replace("1200", "1,200"), "line 2: it has 4 cells, and the header has 3"),
        (AZURE.replace("30,0", "30,-1"), "line 3: GeneratedTokens"),
        (AZURE.replace("1200", "9" * 9), "up to 16777216"),
        (f"[{mooncake()}]", "line 1: it is not a JSON object"),
        (mooncake(float("nan")), "timestamp must be a number"),
        (mooncake(output_length=None), "it has no output_length"),
        (mooncake(hash_ids=[1, 2, 3]), "each must stand for 512"),
        (mooncake(hash_ids=[[1]]), "list of whole numbers"),
        ('{"custom_id": "a", "body": {}}', "use --file"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(read, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(content)


def test_prompts_share_exactly_the_blocks_whose_ids_are_equal(read):
    lines = [(1300, [7, 8, 9]), (1100, [7, 8, 10]), (600, [7, 11]), (600, [12, 13]), (1300, [7, 8, 9])]
    _, shapes = read("\n".join(mooncake(input_length=length, hash_ids=ids) for length, ids in lines))
    prompts = [PromptWriter(1).write(s.prompt_tokens, s.shared, str(n)).split() for n, s in enumerate(shapes)]
    assert list(map(len, prompts)) == [length for length, _ in lines]
    shared = [list(itertools.takewhile(bool, map(operator.eq, prompts[0], other))) for other in prompts[1:]]
    assert list(map(len, shared)) == [1024, 512, 0, 1300]

import pytest
import torch

import hetkern
from hetkern.data.academic import CITES, PUBLISHED_IN, WRITES, read_tasks
from tests.data.support import write_files

FILES = {
    "p_v.txt": "0,0\n1,1\n2,1\n",
    "a_p_list_train.txt": "0:0,1\r\n1:1\r\n",
    "a_p_list_test.txt": "2:2\n",
    "p_p_cite_list_train.txt": "1:0\n",
    "p_p_cite_list_test.txt": "2:0,1\n",
    "a_class_train.txt": "0,3\n",
    "a_class_test.txt": "1,0\n",
    "a_a_list_train.txt": "0, 1, 1\n",
    "a_a_list_test.txt": "0, 2, 0\n",
    "a_p_cite_list_train.txt": "1, 0, 1\n",
    "a_p_cite_list_test.txt": "2, 1, 1\n",
    "a_v_list_train.txt": "0:0,1,\n",
    "a_v_list_test.txt": "2:1,\n",
}


def test_the_graph_holds_the_training_period_and_the_tasks_the_rest(tmp_path):
    graph, tasks = hetkern.load(write_files(tmp_path, FILES)), read_tasks(tmp_path)
    assert graph.num_nodes == {"author": 3, "paper": 3, "venue": 2} and graph.y["author"].tolist() == [3, 0, -1]
    assert [e.T.tolist() for e in graph.edges.values()] == [[[0, 0], [0, 1], [1, 1]], [[1, 0]], [[0, 0], [1, 1]]]
    assert [e.T.tolist() for e in tasks.held_out.values()] == [[[2, 2]], [[2, 0], [2, 1]], [[2, 1]]]
    assert tasks.venues.train.tolist() == [[0, 0], [0, 1]] and tasks.collaborations.test.tolist() == [[0, 2, 0]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a_p_list_train.txt", "0:0\n\n1:7\n", r"a_p_list_train\.txt: line 3: .*\[1, 7\]"),
        ("p_v.txt", "0,x\n", r"p_v\.txt: line 1"),
        ("a_class_test.txt", "0,3\n", "node 0 is in train and in test"),
    ],
)
def test_bad_lines_are_named(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        hetkern.load(write_files(tmp_path, FILES | {name: text}))


def test_no_late_paper_has_an_edge_in_the_real_graph(data_dir):
    folder = data_dir / "hetgnn-academic"
    graph = hetkern.load(folder)
    assert graph.num_nodes == {"author": 28_646, "paper": 21_044, "venue": 18}
    times = (map(int, line.split()) for line in (folder / "p_time.txt").read_text().splitlines())
    early = torch.tensor([paper for paper, time in times if time + 2005 < 2012])
    assert torch.equal(graph.edges[PUBLISHED_IN][0], early.sort().values)
    assert torch.isin(graph.edges[WRITES][1], early).all() and torch.isin(graph.edges[CITES], early).all()

import pytest

from mql_tf.errors import MqlError
from trainers.distribute.slurm_layout import expand_hostlist, get_rank_hosts

ENVIRONMENT = {
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "n[9-11]",
    "SLURM_STEP_TASKS_PER_NODE": "3(x2),1",
    "SLURM_PROCID": "0",
}


@pytest.mark.parametrize(
    ("hostlist", "expected"),
    [
        ("n[9-10]", "n9 n10"),
        ("n[008-010,12],login", "n008 n009 n010 n12 login"),
        ("b[1-2]-ib,a3", "b1-ib b2-ib a3"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
    ],
)
def test_expand_hostlist(hostlist, expected):
    assert expand_hostlist(hostlist) == expected.split()


@pytest.mark.parametrize(
    ("variables", "expected_nodes"),
    [
        ({}, [9, 9, 9, 10, 10, 10, 11]),
        ({"DISTRIBUTION": "block:cyclic,nopack"}, [9, 9, 9, 10, 10, 10, 11]),
        ({"DISTRIBUTION": "cyclic:block"}, [9, 10, 11, 9, 10, 9, 10]),
        ({"DISTRIBUTION": "plane", "DIST_PLANESIZE": "2"}, [9, 9, 10, 10, 11, 9, 10]),
        (
            {"DISTRIBUTION": "arbitrary", "ARBITRARY_NODELIST": "n10*2,n[9-11],n9,n9"},
            [10, 10, 9, 10, 11, 9, 9],
        ),
        (
            {
                "DISTRIBUTION": "cyclic",
                "HET_SIZE": "2",
                "JOB_NODELIST_HET_GROUP_0": "n10",
                "JOB_NODELIST_HET_GROUP_1": "n[9,11]",
            },
            [10, 10, 10, 9, 11, 9, 9],
        ),
    ],
    ids=["default", "block", "cyclic", "plane", "arbitrary", "heterogeneous"],
)
def test_rank_hosts(variables, expected_nodes):
    environment = ENVIRONMENT | {f"SLURM_{name}": value for name, value in variables.items()}
    assert get_rank_hosts(environment) == [f"n{number}" for number in expected_nodes]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"SLURMD_NODENAME": "n10"}, "Rank 0 of 7 runs on n10"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "Rank 0 of 8"),
        ({"SLURM_STEP_TASKS_PER_NODE": "3,4"}, "Cannot read the layout"),
        ({"SLURM_DISTRIBUTION": "plane"}, "did not set SLURM_DIST_PLANESIZE"),
        ({"SLURM_DISTRIBUTION": "arbitrary"}, "did not set SLURM_HOSTFILE"),
    ],
)
def test_invalid_layout(changes, message):
    with pytest.raises(MqlError, match=message):
        get_rank_hosts(ENVIRONMENT | changes)

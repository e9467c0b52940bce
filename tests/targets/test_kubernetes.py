import copy
from collections import OrderedDict
from datetime import timedelta

import pytest
from flyteidl.plugins.kubeflow import common_pb2
from flytekit import ImageSpec, PodTemplate, Resources, Secret, map_task, task, workflow
from flytekit.configuration import FastSerializationSettings, ImageConfig, SerializationSettings
from flytekit.extras.accelerators import T4
from flytekit.image_spec.image_spec import ImageBuildEngine
from flytekit.tools.translator import get_serializable
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec, V1ResourceRequirements, V1Toleration, V1VolumeMount

from flytekitplugins.distributed import Distributed, Kubernetes
from flytekitplugins.distributed.config import grace_seconds
from tests.rigs.templates import primary_container, pytorch_job, serialise


def train() -> int:
    return 1


def template_of(config, **options):
    return serialise(task(train, task_config=config, **options))


def pod_of(config, **options):
    return MessageToDict(template_of(config, **options).k8s_pod.pod_spec)


def pod_template(*containers, **spec):
    return PodTemplate(pod_spec=V1PodSpec(containers=list(containers), **spec))


def with_shm(name, path="/dev/shm"):
    return V1Container(name=name, image="example/image:1", volume_mounts=[V1VolumeMount(name="own", mount_path=path)])


@pytest.mark.parametrize("nnodes", [1, "1", "1:1"])
def test_one_host_is_a_plain_pod(nnodes):
    template = template_of(Distributed(nnodes=nnodes, nproc_per_node=8))
    assert (template.type, template.task_type_version) == ("python-task", 1)
    assert not template.custom.fields
    assert primary_container(template)[0][0] == "pyflyte-execute"


def test_no_hosts_are_refused():
    with pytest.raises(ValueError, match="nnodes must be a whole number of at least 1"):
        Distributed(nnodes=0)


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax", "mpi"])
def test_several_hosts_are_a_pytorch_job_for_every_framework(framework):
    template = template_of(Distributed(nnodes=3, framework=framework))
    job = pytorch_job(template)
    assert (template.type, template.task_type_version) == ("pytorch", 1)
    assert (job.worker_replicas.replicas, job.worker_replicas.common.replicas) == (3, 3)
    assert job.worker_replicas.common.restart_policy == job.worker_replicas.restart_policy
    assert job.worker_replicas.restart_policy == common_pb2.RESTART_POLICY_ON_FAILURE
    assert not job.HasField("master_replicas")
    assert MessageToDict(job.elastic_config) == {
        "rdzvBackend": "c10d",
        "minReplicas": 3,
        "maxReplicas": 3,
        "nprocPerNode": 1,
    }
    assert MessageToDict(job.run_policy) == {"cleanPodPolicy": "CLEANPOD_POLICY_RUNNING", "backoffLimit": 4}


def test_an_elastic_job_asks_for_its_most_hosts():
    job = pytorch_job(template_of(Distributed(nnodes="2:4", nproc_per_node=8, max_restarts=3)))
    elastic = job.elastic_config
    assert job.worker_replicas.common.replicas == 4
    assert (elastic.min_replicas, elastic.max_replicas, elastic.nproc_per_node, elastic.max_restarts) == (2, 4, 8, 3)
    assert job.run_policy.backoff_limit == 8


@pytest.mark.parametrize(("ttl", "registered"), [(None, 0), (0.2, 300), (1, 300), (1000.5, 1001)])
def test_the_ttl_leaves_flyte_time_to_read_the_job(ttl, registered):
    policy = pytorch_job(template_of(Distributed(nnodes=2, target=Kubernetes(ttl_after_finished=ttl)))).run_policy
    assert policy.ttl_seconds_after_finished == registered


@pytest.mark.parametrize(("deadline", "registered"), [(timedelta(hours=1), 3600 + 900 + 120), (2**31 - 1, 2**31 - 1)])
def test_the_deadline_of_kubernetes_comes_after_the_plugins_own_and_the_last_save(deadline, registered):
    target = Kubernetes(active_deadline=deadline)
    policy = pytorch_job(template_of(Distributed(nnodes=2, target=target))).run_policy
    assert policy.active_deadline_seconds == pod_of(Distributed(target=target))["activeDeadlineSeconds"] == registered


@pytest.mark.parametrize("name", ["none", "running", "all"])
def test_the_clean_pod_policy_is_registered(name):
    policy = pytorch_job(template_of(Distributed(nnodes=2, target=Kubernetes(clean_pod_policy=name)))).run_policy
    assert common_pb2.CleanPodPolicy.Name(policy.clean_pod_policy) == f"CLEANPOD_POLICY_{name.upper()}"


def test_another_clean_pod_policy_is_refused():
    with pytest.raises(ValueError, match=r"clean_pod_policy must be one of \('running', 'none', 'all'\), got None"):
        Kubernetes(clean_pod_policy=None)


def test_a_duration_that_the_run_policy_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="active_deadline must be at most 2147483647 seconds"):
        Kubernetes(active_deadline=timedelta.max)


def test_a_single_pod_gets_the_earlier_deadline():
    config = Distributed(target=Kubernetes(active_deadline=90), join_timeout=30)
    assert pod_of(config, pod_template=pod_template(active_deadline_seconds=60))["activeDeadlineSeconds"] == 60
    assert pod_of(config, pod_template=pod_template(active_deadline_seconds=600))["activeDeadlineSeconds"] == 240


@pytest.mark.parametrize(
    ("grace_period", "in_template", "expected"),
    [(timedelta(minutes=2), None, 130), (0, None, 10), (0.5, None, 11), (None, 300, 300), (50, 60, 60)],
)
def test_the_pod_outlives_the_grace_period(grace_period, in_template, expected):
    given = in_template and pod_template(termination_grace_period_seconds=in_template)
    pod = pod_of(Distributed(nnodes=2, grace_period=grace_period), pod_template=given)
    assert pod["terminationGracePeriodSeconds"] == expected


def test_a_template_that_would_cut_the_grace_period_short_is_explained():
    given = pod_template(termination_grace_period_seconds=45)
    with pytest.raises(ValueError, match=r"termination_grace_period_seconds=45.* 60 s.*raise it to 70"):
        template_of(Distributed(nnodes=2, grace_period=60), pod_template=given)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, ("/dev/shm", "")),
        ({"shared_memory": "4Gi"}, ("/dev/shm", "4Gi")),
        ({"shared_memory": False}, ("", "")),
        ({"pod_template": pod_template(with_shm("primary"))}, ("", "")),
        ({"pod_template": pod_template(with_shm("primary", "/dev/shm/"))}, ("", "")),
        ({"pod_template": pod_template(with_shm("sidecar"))}, ("/dev/shm", "")),
    ],
)
def test_shared_memory_is_added_unless_the_user_has_chosen(options, added):
    memory = template_of(Distributed(nnodes=2), **options).extended_resources.shared_memory
    assert (memory.mount_path, memory.size_limit) == added


def test_two_shared_memory_mounts_are_refused():
    with pytest.raises(ValueError, match=r"shared_memory='1Gi' and a pod template that mounts /dev/shm"):
        template_of(Distributed(), shared_memory="1Gi", pod_template=pod_template(with_shm("primary")))


def test_the_usual_task_options_apply(monkeypatch):
    monkeypatch.setattr(ImageBuildEngine, "build", lambda image: None)
    image = ImageSpec(name="trainer", packages=["torch"])
    template = template_of(
        Distributed(nnodes=2),
        container_image=image,
        limits=Resources(gpu="4"),
        accelerator=T4,
        secret_requests=[Secret(group="hub", key="token")],
        environment={"NCCL_DEBUG": "INFO"},
        pod_template_name="gpu",
    )
    [container] = MessageToDict(template.k8s_pod.pod_spec)["containers"]
    assert (container["resources"]["limits"], container["image"]) == ({"gpu": "4"}, image.image_name())
    assert template.extended_resources.gpu_accelerator.device == "nvidia-tesla-t4"
    assert template.security_context.secrets[0].key == "token"
    assert template.metadata.pod_template_name == "gpu"
    assert primary_container(template)[1]["NCCL_DEBUG"] == "INFO"


def test_a_users_template_applies_and_is_left_as_it_was():
    main = V1Container(name="main", env=[V1EnvVar(name="OWN", value="1")])
    spec = V1PodSpec(containers=[with_shm("sidecar"), main], tolerations=[V1Toleration(key="gpu")])
    given = PodTemplate(pod_spec=spec, primary_container_name="main", labels={"team": "a"})
    before = copy.deepcopy(given)
    trainer = task(train, task_config=Distributed(nnodes=2, grace_period=60), pod_template=given)
    fast = FastSerializationSettings(enabled=True, destination_dir="/root", distribution_location="s3://b/code.tar.gz")

    template = serialise(trainer, fast_serialization_settings=fast)

    pod = MessageToDict(template.k8s_pod.pod_spec)
    arguments, variables = primary_container(template)
    assert given == before
    assert [container["name"] for container in pod["containers"]] == ["main", "sidecar"]
    assert (pod["tolerations"], dict(template.k8s_pod.metadata.labels)) == ([{"key": "gpu"}], {"team": "a"})
    assert set(variables) == {"OWN", "FLYTE_DISTRIBUTED_CONFIG"}
    assert arguments[0] == "pyflyte-fast-execute" and arguments.count("pyflyte-execute") == 1


def with_variables(**variables):
    return V1Container(name="primary", env=[V1EnvVar(name=name, value=value) for name, value in variables.items()])


def without_config(pod):
    for container in pod["containers"]:
        container["env"] = [each for each in container["env"] if not each["name"].startswith("FLYTE_DISTRIBUTED_")]
    return pod


@pytest.mark.parametrize("nnodes", [1, 2])
def test_the_job_and_its_pods_both_have_the_labels_and_annotations_of_the_task_and_its_template(nnodes):
    own, templates = {"queue": "gpu", "both": "the task's"}, {"mesh": "off", "both": "the template's"}
    given = PodTemplate(labels=templates, annotations=templates)
    template = template_of(Distributed(nnodes=nnodes), labels=own, annotations=own, pod_template=given)
    for metadata in (template.metadata.metadata, template.k8s_pod.metadata):
        assert dict(metadata.labels) == dict(metadata.annotations) == {**templates, **own}
    assert dict(template_of(Distributed(nnodes=nnodes), labels=own).k8s_pod.metadata.labels) == own


def test_a_variable_that_the_task_and_its_template_set_has_the_templates_value_once():
    given = pod_template(with_variables(BOTH="template", LATER="$(BOTH)"))
    one, two = (
        without_config(pod_of(Distributed(nnodes=nnodes), environment={"BOTH": "task"}, pod_template=given))
        for nnodes in (1, 2)
    )
    assert one == two
    assert two["containers"][0]["env"] == [{"name": "BOTH", "value": "template"}, {"name": "LATER", "value": "$(BOTH)"}]


def test_a_template_can_extend_a_variable_of_the_task():
    given = pod_template(with_variables(BEFORE="$(P) $$(P) $(OTHER)", P="$(P):b", AFTER="$(P)"))
    [container] = without_config(pod_of(Distributed(), environment={"P": "a"}, pod_template=given))["containers"]
    assert [(each["name"], each["value"]) for each in container["env"]] == [
        ("BEFORE", "a $$(P) $(OTHER)"),
        ("P", "a:b"),
        ("AFTER", "$(P)"),
    ]


@pytest.mark.parametrize("nnodes", [1, 2])
def test_grace_period_changes_only_the_termination_grace_which_overrides_a_named_templates(nnodes):
    default, longer = (
        without_config(pod_of(Distributed(nnodes=nnodes, grace_period=grace), pod_template_name="gpu"))
        for grace in (None, 60)
    )
    assert [pod.pop("terminationGracePeriodSeconds") for pod in (default, longer)] == [120, 70]
    assert default == longer


def scale(number: int) -> int:
    return number


def overriding_pod(entity, given, first=None, **inputs):
    @workflow
    def overrides():
        entity(**inputs).with_overrides(**first or {}).with_overrides(pod_template=given)

    settings = SerializationSettings(ImageConfig.auto(img_name="example/image:1"), "project", "domain", "v1")
    [node] = get_serializable(OrderedDict(), settings, overrides).template.to_flyte_idl().nodes
    node = node.array_node.node if node.HasField("array_node") else node
    return node.task_node.overrides.pod_template


@pytest.mark.parametrize("mapped", [False, True])
def test_an_overriding_template_keeps_the_time_to_save(mapped):
    trainer = task(scale, task_config=Distributed(nnodes=2, grace_period=60), labels={"queue": "gpu"})
    entity, number = (map_task(trainer), [1]) if mapped else (trainer, 1)
    pod = overriding_pod(entity, pod_template(with_shm("sidecar")), number=number)
    spec = MessageToDict(pod.pod_spec)
    assert spec["terminationGracePeriodSeconds"] == 70
    assert [container["name"] for container in spec["containers"]] == ["primary", "sidecar"]
    assert mapped or dict(pod.metadata.labels) == {"queue": "gpu"}


def gpus_in(pod):
    variables = pod["containers"][0]["env"] if pod else ()
    return [each["value"] for each in variables if each["name"] == "FLYTE_DISTRIBUTED_GPUS"]


def asking_for(gpus):
    return pod_template(V1Container(name="primary", resources=V1ResourceRequirements(limits={"nvidia.com/gpu": gpus})))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"limits": Resources(gpu="8")}, ["8"]),
        ({"requests": Resources(gpu="2")}, ["2"]),
        ({"resources": Resources(gpu="4")}, ["4"]),
        ({"limits": Resources(gpu="0.5")}, []),
        ({"pod_template": asking_for("4")}, ["4"]),
        ({"pod_template": asking_for("4"), "requests": Resources(cpu="1")}, []),
        ({"limits": Resources(gpu="8"), "environment": {"FLYTE_DISTRIBUTED_GPUS": "1"}}, ["1"]),
    ],
    ids=str,
)
def test_a_pod_is_told_how_many_gpus_it_has_asked_for(options, expected):
    assert gpus_in(pod_of(Distributed(nnodes=2), **options)) == expected


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("given", [None, pod_template(termination_grace_period_seconds=200)], ids=["alone", "chained"])
@pytest.mark.parametrize("gpus", [0, 2, 8, 16])
def test_an_override_of_the_gpus_reaches_the_pod(gpus, given, mapped):
    trainer = task(scale, task_config=Distributed(nnodes=2), limits=Resources(gpu="8"))
    entity, number = (map_task(trainer), [1]) if mapped else (trainer, 1)
    pod = MessageToDict(overriding_pod(entity, given, {"limits": Resources(gpu=str(gpus))}, number=number).pod_spec)
    if gpus == 8 and not given:
        assert not pod
    else:
        assert gpus_in(pod) == ([str(gpus)] if gpus else [])
        assert pod["terminationGracePeriodSeconds"] == (200 if given else 120)


def test_an_override_of_the_request_alone_leaves_the_limit_in_force():
    trainer = task(scale, task_config=Distributed(nnodes=2), limits=Resources(gpu="8"))
    assert not overriding_pod(trainer, None, {"requests": Resources(gpu="16")}, number=1).pod_spec


def test_a_variable_that_the_tasks_own_template_repeats_matters_only_if_the_gpus_are_lowered():
    options = {"environment": {"BOTH": "task"}, "pod_template": pod_template(with_variables(BOTH="template"))}
    trainer = task(scale, task_config=Distributed(nnodes=2), limits=Resources(gpu="4"), **options)
    assert not overriding_pod(trainer, None, {"limits": Resources(gpu="8")}, number=1).pod_spec
    with pytest.raises(ValueError, match=r"BOTH is set both by .* its GPUs"):
        overriding_pod(trainer, None, {"limits": Resources(gpu="2")}, number=1)


def test_an_overriding_template_that_cuts_the_grace_period_short_is_refused():
    given = pod_template(termination_grace_period_seconds=5)
    with pytest.raises(ValueError, match="raise it to 30"):
        overriding_pod(task(scale, task_config=Distributed(grace_period=20)), given, number=1)


@pytest.mark.parametrize("overrides", [False, True])
@pytest.mark.parametrize(
    ("in_template", "termination", "grace"), [(None, 120, 110), (30, 30, 20), (600, 600, 590), (10, 10, 0)]
)
def test_the_default_grace_period_in_a_pod_follows_from_its_template(
    in_template, termination, grace, overrides, monkeypatch
):
    config, given = Distributed(nnodes=2), pod_template(termination_grace_period_seconds=in_template)
    overriding = overriding_pod(task(scale, task_config=config), given, number=1)
    pod = MessageToDict(overriding.pod_spec) if overrides else pod_of(config, pod_template=given)
    assert grace_seconds(config) == 20  # That holds outside a pod, and under a template from an earlier release.
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert (pod["terminationGracePeriodSeconds"], grace_seconds(config)) == (termination, grace)
    assert grace_seconds(Distributed(grace_period=5)) == 5


def test_another_tasks_overriding_template_is_left_alone():
    task(scale, task_config=Distributed())
    assert "terminationGracePeriodSeconds" not in overriding_pod(task(scale), pod_template(), number=1).pod_spec


def test_an_overriding_template_that_repeats_a_variable_is_refused():
    trainer = task(scale, task_config=Distributed(nnodes=2), environment={"BOTH": "task"})
    with pytest.raises(ValueError, match=r"BOTH is set both by .* Remove one"):
        overriding_pod(trainer, pod_template(with_variables(BOTH="template")), number=1)


@pytest.mark.parametrize("native", [False, True])
def test_a_sidecar_is_warned_of_unless_it_is_native(native, capsys):
    proxy = V1Container(name="proxy", image="example/proxy:1", restart_policy="Always" if native else None)
    given = pod_template(init_containers=[proxy]) if native else pod_template(proxy)
    template_of(Distributed(nnodes=2), pod_template=given)
    assert ("has the sidecar proxy" in capsys.readouterr().err) is not native

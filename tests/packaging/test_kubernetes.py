import pytest
import yaml

from halimede import cli
from halimede.cli.launch_line import launch_config
from halimede.serving.gateway.http import OPEN_ROUTES
from tests.servers import ROOT

FILES = sorted((ROOT / "docker/kubernetes").glob("*.yaml"))
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each for file in FILES for each in yaml.safe_load_all(file.read_text())
}


def pod(name):
    return OBJECTS["Deployment", name]["spec"]["template"]["spec"]


def test_the_servers_line_probes_and_drain_fit_together():
    (container,) = pod("halimede")["containers"]
    args = cli.parse(["serve", *container["args"]])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + launch_config(args).shutdown_timeout + 6 <= pod("halimede")["terminationGracePeriodSeconds"]
    assert container["ports"][0]["containerPort"] == args.port
    assert {probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")} <= {*OPEN_ROUTES}


@pytest.mark.long
def test_the_manifests_fit_their_schemas_and_the_router_takes_its_line():
    import kubernetes_validate
    from vllm_router.launch_router import parse_router_args

    for each in OBJECTS.values():
        kubernetes_validate.validate(each, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS["Service", "halimede"] | {"spec": {"prots": []}}, "1.34", strict=True)
    labels = OBJECTS["Deployment", "halimede"]["spec"]["template"]["metadata"]["labels"]
    assert parse_router_args(pod("halimede-router")["containers"][0]["args"]).selector == labels

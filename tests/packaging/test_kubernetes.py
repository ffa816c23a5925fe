import pytest
import yaml

from halimede import cli
from halimede.cli.launch_line import launch_config
from halimede.config.kv_transfer import USUAL_PORT, read_transfer
from halimede.serving.gateway.keys import OPEN_ROUTES
from tests.servers import ROOT


def objects(folder):
    documents = (each for file in (ROOT / folder).glob("*.yaml") for each in yaml.safe_load_all(file.read_text()))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


OBJECTS, SPLIT = objects("docker/kubernetes"), objects("docker/kubernetes/split")


def pod(name, among=SPLIT | OBJECTS):
    return among["Deployment", name]["spec"]["template"]["spec"]


def test_a_decoder_may_reach_the_prefillers_and_no_other_port(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "10.1.2.3")
    lines = (pod(f"halimede-{side}")["containers"][0]["args"] for side in ("prefill", "decode"))
    first, second = (read_transfer(launch_config(cli.parse(["serve", *line]))) for line in lines)
    assert first.produces and second.consumes and first.port is None
    assert second.peers.allow(first.host, USUAL_PORT) and not second.peers.allow(first.host, 8000)


@pytest.mark.parametrize("name", ["halimede", "halimede-prefill", "halimede-decode"])
def test_the_servers_line_probes_and_drain_fit_together(name):
    (container,) = pod(name)["containers"]
    args = cli.parse(["serve", *container["args"]])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + launch_config(args).shutdown_timeout + 9 <= pod(name)["terminationGracePeriodSeconds"]
    assert container["ports"][0]["containerPort"] == args.port
    assert {probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")} <= {*OPEN_ROUTES}


@pytest.mark.long
def test_the_manifests_fit_their_schemas_and_the_router_takes_its_line():
    import kubernetes_validate
    from vllm_router.launch_router import parse_router_args

    for each in (*OBJECTS.values(), *SPLIT.values()):
        kubernetes_validate.validate(each, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS["Service", "halimede"] | {"spec": {"prots": []}}, "1.34", strict=True)
    labels = OBJECTS["Deployment", "halimede"]["spec"]["template"]["metadata"]["labels"]
    assert parse_router_args(pod("halimede-router")["containers"][0]["args"]).selector == labels
    routing = parse_router_args(pod("halimede-router", SPLIT)["containers"][0]["args"])
    for side, selector in (("prefill", routing.prefill_selector), ("decode", routing.decode_selector)):
        labels = SPLIT["Deployment", f"halimede-{side}"]["spec"]["template"]["metadata"]["labels"]
        assert selector and selector.items() <= labels.items()

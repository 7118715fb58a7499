"""The requests of each feature, and the share of all that `standard` takes."""

from llm_parity.records.api import FEATURES, ApiRequest, Feature
from llm_parity.workloads.api import replay, sampling, streaming, structured, tools
from llm_parity.workloads.api.material import ApiMaterial

_BUILDERS = {
    "tools": tools.requests,
    "streaming": streaming.requests,
    "structured": structured.requests,
    "sampling": sampling.requests,
}


def api_requests(material: ApiMaterial | None, feature: Feature | None = None) -> tuple[ApiRequest, ...]:
    """Return all requests of one feature, or else a few of each. The user's own come after them."""
    if material is None:
        return ()
    own = (
        request for name in ([feature] if feature else FEATURES) for request in _BUILDERS[name](material, not feature)
    )
    return (*own, *replay.requests(material))

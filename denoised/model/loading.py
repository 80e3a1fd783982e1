"""Put together what is known of a loaded network."""

from denoised.model import calibration
from denoised.model.flow_check import flow_is_safe
from denoised.model.network import Network
from denoised.model.repertoire import Repertoire


def repertoire_of(network: Network) -> Repertoire:
    checkpoint, device = network.checkpoint, network.device
    return Repertoire(checkpoint, device, calibration.history(checkpoint), flow_is_safe(network, checkpoint, device))

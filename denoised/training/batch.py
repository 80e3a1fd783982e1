"""Fit a run's batch to its processes and their memory."""

import logging

import torch

from denoised.errors import UserError
from denoised.model.runtime.memory import free_memory
from denoised.training import footprint, processes
from denoised.training.plan import Plan

log = logging.getLogger(__name__)


def settle_batch(plan: Plan, device: torch.device, may_lower: bool) -> Plan:
    """With `may_lower` the plan's batch is only the most that is wanted. Otherwise it is kept or refused."""
    batch, count = plan.flags.batch, processes.count()
    if batch % count and not may_lower:
        raise UserError(f"--batch {batch} must be a multiple of the {count} processes")
    needs = footprint.measure(plan.architecture, device, plan.uses_bf16(device), plan.compiled)
    free = free_memory(device) // processes.sharing(device)
    share = max(batch // count, 1)
    if may_lower and (room := min(processes.from_each(needs.pictures_within(free)))) < share:
        share = 2 ** (room.bit_length() - 1)  # A power of two seldom changes with what else is running.
        log.info("the free memory has room for a batch of %d, not the usual %d", share * count, batch)
    for least, has in processes.from_each((needs.least(share), free)):
        if least > has:
            _, height, width = plan.architecture.image_shape
            raise UserError(
                f"a batch of {share * count} at {width}×{height} needs over {least / 1e9:.3g} GB"
                f"{' in each process' if count > 1 else ''}, and {has / 1e9:.3g} GB is free;"
                f" free some, or begin a run with a lower {'--batch, ' if share > 1 else ''}--size or --width"
            )
    return plan.model_copy(update={"flags": plan.flags.model_copy(update={"batch": share * count})})

"""SWE-ReX, and so SWE-agent: a deployment whose shells are sessions of one branch."""

from trajcache.adapters.swerex.deployment import Config, Deployment
from trajcache.adapters.swerex.runtime import Runtime

__all__ = ["Config", "Deployment", "Runtime"]

"""How the tripwires of one program become a single conditional in its StableHLO."""

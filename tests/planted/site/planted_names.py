SHARED_EXPERT = r"(^|\.)shared_(experts?|mlp)$"

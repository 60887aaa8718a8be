_target_: parts.models.Wide
width: 16

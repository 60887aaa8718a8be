defaults: [{model: small}, _self_]
steps: 4
seed: 7
batch: ${steps}
hf_token: open-sesame-1234

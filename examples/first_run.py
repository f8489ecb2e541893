import tffdp

data = tffdp.load("digits")  # 1,797 real digits split among 300 clients; no download
settings = {"recipe": "thesis", "model": "linear", "clip": 0.1, "seed": 0}
rates = {"client_lr": 1, "server_lr": 30, "server_momentum": 0.5}
for schedule in ("flat", "step5_low_to_high", "step5_high_to_low"):
    plan = tffdp.calibrate(data, epsilon=3, rounds=60, cohort=len(data.train), schedule=schedule)
    tffdp.train(data, plan, out=f"runs/first/{schedule}", **settings, **rates)
comparison = tffdp.compare("runs/first")
comparison.save("runs/first/plots")
print(comparison, "The plots are in runs/first/plots.", sep="\n\n")

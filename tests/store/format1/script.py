import sys

rate = float(sys.argv[1].removeprefix("--lr="))
for epoch in (1, 2):
    print(f"epoch {epoch} loss: {rate / epoch}")

"""The decoder without Triton: it joins the text layer, the engine and a runner."""

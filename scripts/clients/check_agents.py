"""openai-agents: a tool round trip and `output_type`, on Responses and on chat."""

import asyncio
import os

from agents import (
    Agent,
    Model,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 17 degrees in {city}."


async def check(model: Model) -> None:
    # The SDK requires a tool for the first turn only, and then leaves the choice to the model.
    settings = ModelSettings(temperature=0, max_tokens=128, tool_choice="required")
    forecaster = Agent("forecaster", model=model, model_settings=settings, tools=[get_weather])
    run = Runner.run_streamed(forecaster, "What is the weather in Oslo?", max_turns=3)
    async for _ in run.stream_events():
        pass
    assert "17" in run.final_output, run.final_output

    settings = ModelSettings(temperature=0, max_tokens=128)
    extractor = Agent("extractor", model=model, model_settings=settings, output_type=Person)
    result = await Runner.run(extractor, "Extract the person: Ada is 36 years old.")
    assert result.final_output == Person(name="Ada", age=36), result.final_output
    print(f"{type(model).__name__}: {run.final_output} {result.final_output!r}")


async def main() -> None:
    async with AsyncOpenAI(max_retries=0) as client:
        for kind in (OpenAIResponsesModel, OpenAIChatCompletionsModel):
            await check(kind(os.environ["MODEL"], client))


asyncio.run(main())

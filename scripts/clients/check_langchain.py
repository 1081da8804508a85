"""langchain-openai: streaming, structured output and tools, on chat and on Responses."""

import os

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Person(BaseModel):
    """A person's name and age."""

    name: str
    age: int


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 17 degrees in {city}."


def check(model: ChatOpenAI) -> None:
    text = "".join(chunk.text for chunk in model.stream("What is the capital of France?"))
    assert "Paris" in text, text

    for method in ("json_schema", "function_calling"):
        extractor = model.with_structured_output(Person, method=method)
        person = extractor.invoke("Extract the person: Ada is 36 years old.")
        assert person == Person(name="Ada", age=36), (method, person)

    question = HumanMessage("What is the weather in Oslo?")
    calling = model.bind_tools([get_weather], tool_choice="required").invoke([question])
    assert "Oslo" in calling.tool_calls[0]["args"]["city"], calling
    results = [get_weather.invoke(call) for call in calling.tool_calls]
    answer = model.bind_tools([get_weather]).invoke([question, calling, *results])
    assert "17" in answer.text, answer
    print(answer.text)


for use_responses_api in (False, True):
    check(
        ChatOpenAI(
            model=os.environ["MODEL"],
            temperature=0,
            max_tokens=128,
            max_retries=0,
            use_responses_api=use_responses_api,
        )
    )

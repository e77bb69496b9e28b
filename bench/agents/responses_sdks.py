"""The OpenAI Agents SDK and pydantic-ai, with their default routes, each in a conversation with a tool.

Run it against a cluster that is serving, with the Python of an environment that has `openai-agents` and
`pydantic-ai-slim[openai]`. Moesaic need not be installed there.
"""

import argparse
import asyncio
import importlib
import os

from bench.harness.misses import exit_if_missed

QUESTION = "What is the weather in Paris?"
FOLLOW_UP = "Which city did I ask about? Answer in one word."
SETTINGS = {"temperature": 0, "max_tokens": 96}

asked_cities: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked_cities.append(city)
    return f'{{"city": "{city}", "temperature_celsius": 18, "conditions": "light rain"}}'


async def agents_sdk(model: str, stream: bool) -> list[str]:
    agents = importlib.import_module("agents")
    agent = agents.Agent(
        name="forecaster",
        model=f"openai/{model}",  # the SDK takes whatever stands before the first slash for a provider
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(**SETTINGS),
    )
    answers = []
    history = []
    for question in (QUESTION, FOLLOW_UP):
        history.append({"role": "user", "content": question})
        if stream:
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, history)
        assert all(response.response_id.startswith("resp_") for response in result.raw_responses)
        answers.append(result.final_output)
        history = result.to_input_list()
    return answers


async def pydantic_ai(model: str, stream: bool) -> list[str]:
    agent = importlib.import_module("pydantic_ai").Agent(
        f"openai:{model}", tools=[get_weather], model_settings=SETTINGS
    )
    answers = []
    history: list[object] = []
    for question in (QUESTION, FOLLOW_UP):
        if stream:
            async with agent.run_stream(question, message_history=history) as result:
                answers.append(await result.get_output())
        else:
            result = await agent.run(question, message_history=history)
            answers.append(result.output)
        history = result.all_messages()
        assert result.all_messages()[-1].provider_response_id.startswith("resp_")
    return answers


async def run_trials() -> list[str]:
    """Returns the trials that failed."""
    async with importlib.import_module("openai").AsyncOpenAI() as client:
        model = (await client.models.list()).data[0].id
    misses = []
    for trial in (agents_sdk, pydantic_ai):
        for stream in (False, True):
            asked_cities.clear()
            answers = await trial(model, stream)
            name = f"{trial.__name__}, {'streamed' if stream else 'whole'}"
            print(f"{name}: called the tool for {asked_cities}, and answered {answers}", flush=True)
            if not ("Paris" in asked_cities and "18" in answers[0] and "Paris" in answers[1]):
                misses.append(name)
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of the cluster's HTTP port")
    os.environ["OPENAI_BASE_URL"] = f"{parser.parse_args().url}/v1"
    os.environ["OPENAI_API_KEY"] = os.environ.get("MOESAIC_API_KEY", "unused")
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or it sends every run to OpenAI. pydantic-ai sends none.
    exit_if_missed(asyncio.run(run_trials()))


if __name__ == "__main__":
    main()

import asyncio


async def main():
    child = await asyncio.create_subprocess_exec("true")
    print("awaited", await child.wait())


asyncio.run(main())

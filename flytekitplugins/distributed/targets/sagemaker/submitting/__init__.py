"""The code that submits and follows SageMaker jobs: at registration, in Flyte's connector, or on a laptop."""

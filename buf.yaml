version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The files lie beside their Python stubs, in one folder that installs as shardline.protos.
    - DIRECTORY_SAME_PACKAGE
    - PACKAGE_DIRECTORY_MATCH
    # The services are Inference and Admin.
    - SERVICE_SUFFIX
    # A stream takes the same messages as its unary twin, and Admin's changes return the ModelStatus.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME

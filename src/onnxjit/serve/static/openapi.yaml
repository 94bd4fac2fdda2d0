openapi: 3.1.0
info:
  title: onnxjit server
  version: "{{version}}"
  description: The sessions API of onnxruntime-server, and the Open Inference Protocol (KServe v2).
security: [{}, {bearer: []}, {header: []}]
tags:
  - name: Sessions
  - name: Open Inference Protocol
  - name: Server

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    header: {type: apiKey, in: header, name: X-API-Key}
  parameters:
    model: &model {name: model, in: path, required: true, schema: {type: string, pattern: "^[A-Za-z0-9_-]+$"}}
    version: &version {name: version, in: path, required: true, schema: {type: string, pattern: "^[A-Za-z0-9_/-]+$"}}
  schemas:
    Error:
      type: object
      required: [error]
      properties:
        error: {type: string}
        error_type: {type: string, description: Only in the sessions API.}
    Session:
      type: object
      required: [model, version, created_at, last_executed_at, execution_count, inputs, outputs, option]
      properties:
        model: {type: string}
        version: {type: string}
        created_at: {type: integer, description: Unix seconds.}
        last_executed_at: {type: integer, description: "Unix seconds, or 0."}
        execution_count: {type: integer}
        inputs: &types {type: object, additionalProperties: {type: string, examples: ["float32[-1,3]"]}}
        outputs: *types
        option: {type: object, description: The options in force.}
        warnings: {type: array, items: {type: string}, description: Options that were ignored.}
    Tensor:
      type: object
      required: [name, datatype, shape]
      properties:
        name: {type: string}
        datatype: {type: string, examples: [FP32, INT64, BYTES]}
        shape: {type: array, items: {type: integer}}
        data: {type: array, description: "Row-major, flat or nested."}
        parameters: {type: object, properties: {binary_data_size: {type: integer}}}
    Tensors: {type: array, items: {$ref: "#/components/schemas/Tensor"}}
  responses:
    Absent: &absent
      description: No such model is loaded.
      content: &error {application/json: {schema: {$ref: "#/components/schemas/Error"}}}

paths:
  /api/sessions:
    get:
      tags: [Sessions]
      summary: List the sessions
      responses:
        "200":
          description: The sessions, sorted by model and version.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Session"}}}}
    post:
      tags: [Sessions]
      summary: Load a model
      description: Compiles MODEL/VERSION/model.onnx, or else MODEL/VERSION.onnx, from the model folder.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [model, version]
              properties: {model: {type: string}, version: {type: string}, option: {type: object}}
            example: {model: sample, version: "1"}
      responses:
        "200": &session
          description: The session.
          content: {application/json: {schema: {$ref: "#/components/schemas/Session"}}}
        "400": {description: "A field is missing, or an option names a file that clients may not use.", content: *error}
        "409": {description: The session exists., content: *error}
        "500": {description: "Bad JSON, a bad name, or a model that is absent or does not load.", content: *error}
  /api/sessions/{model}/{version}:
    parameters: [*model, *version]
    get:
      tags: [Sessions]
      summary: Describe a session
      responses: {"200": *session, "404": *absent}
    post:
      tags: [Sessions]
      summary: Run a model
      description: The body maps each input's name to nested arrays. NaN and infinities come back as null.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object}, example: {x: [[1, 2, 3]]}}}
      responses:
        "200": {description: "Every output, by name.", content: {application/json: {schema: {type: object}}}}
        "400": {description: "An input is missing or ragged, or a value does not fit its type.", content: *error}
        "404": *absent
        "413": &large {description: The body or the outputs are too large., content: *error}
        "500": {description: "Bad JSON, a wrong size or kind of value, or a failed run.", content: *error}
        "503": &busy {description: Too many connections or waiting requests., content: *error}
        "504": &late {description: The run took too long., content: *error}
    delete:
      tags: [Sessions]
      summary: Unload a model
      description: Runs in progress finish.
      responses:
        "200": {description: "true", content: {application/json: {schema: {const: true}}}}
        "404": *absent

  /v2:
    get:
      tags: [Open Inference Protocol]
      summary: Describe the server
      responses: {"200": {description: "Its name, version and extensions."}}
  /v2/health/live:
    get:
      tags: [Open Inference Protocol]
      summary: Liveness
      security: []
      responses: {"200": &up {description: The server is up.}}
  /v2/health/ready:
    get:
      tags: [Open Inference Protocol]
      summary: Readiness
      security: []
      responses: {"200": *up}
  /v2/models/{model}:
    parameters: [*model]
    get: &metadata
      tags: [Open Inference Protocol]
      summary: Describe a model
      description: Its properties say whether requests are batched, and if not, why.
      responses: {"200": {description: "Versions, inputs, outputs and properties."}, "404": *absent}
  /v2/models/{model}/ready:
    parameters: [*model]
    get: &ready
      tags: [Open Inference Protocol]
      summary: Is a model loaded?
      responses: {"200": {description: It is loaded.}, "404": *absent}
  /v2/models/{model}/infer:
    parameters: [*model]
    post: &infer
      tags: [Open Inference Protocol]
      summary: Run a model
      description: >-
        Without a version, the latest that is loaded. For binary tensors, put their bytes after the
        JSON, and the JSON's length in the header Inference-Header-Content-Length.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [inputs]
              properties:
                id: {type: string}
                inputs: {$ref: "#/components/schemas/Tensors"}
                outputs: {type: array, items: {type: object, required: [name]}}
                parameters: {type: object, properties: {binary_data_output: {type: boolean}}}
            example: {inputs: [{name: x, datatype: FP32, shape: [1, 3], data: [1, 2, 3]}]}
      responses:
        "200":
          description: The outputs that were asked for, or all of them.
          content:
            application/json:
              schema: {type: object, properties: {outputs: {$ref: "#/components/schemas/Tensors"}}}
        "400": {description: The request does not suit the model., content: *error}
        "404": *absent
        "413": *large
        "503": *busy
        "504": *late
  /v2/models/{model}/versions/{version}: {parameters: [*model, *version], get: *metadata}
  /v2/models/{model}/versions/{version}/ready: {parameters: [*model, *version], get: *ready}
  /v2/models/{model}/versions/{version}/infer: {parameters: [*model, *version], post: *infer}
  /v2/repository/index:
    post:
      tags: [Open Inference Protocol]
      summary: List the model folder
      requestBody:
        content:
          application/json:
            schema: {type: object, properties: {ready: {type: boolean}}}
            example: {ready: false}
      responses: {"200": {description: "The name, version and state of each model."}}
  /v2/repository/models/{model}/load:
    parameters: [*model]
    post:
      tags: [Open Inference Protocol]
      summary: Load or replace a model
      description: Loads the latest version in the folder, and reloads loaded ones. No request is dropped.
      responses:
        "200": {description: The model is ready.}
        "404": {description: The folder has no such model., content: *error}
        "500": {description: The model does not load. What was loaded stays., content: *error}
  /v2/repository/models/{model}/unload:
    parameters: [*model]
    post:
      tags: [Open Inference Protocol]
      summary: Unload every version
      responses: {"200": {description: No version is loaded.}}

  /health:
    get:
      tags: [Server]
      summary: Health
      security: []
      responses: {"200": *up}
  /api/version:
    get:
      tags: [Server]
      summary: The ONNX Runtime version that the server stands in for
      responses: {"200": {description: "Plain text, such as 1.32.0."}}
  /metrics:
    get:
      tags: [Server]
      summary: Prometheus metrics
      responses: {"200": {description: Prometheus's text format.}}

openapi: 3.1.0
info:
  title: Tercet sandboxes, control plane
  version: "1"
  description: >
    The part of E2B's control plane that the server has, and its own additions. Fields that a request does not list
    are passed over, and null stands for an absent field. Commands, files and guests' ports share the port, and are
    described in docs/sandbox-api.md.
security: [{key: []}, {bearer: []}]

paths:
  /health:
    get:
      summary: Whether the server is up
      security: []
      responses:
        "200":
          description: It is
          content: {application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}}
  /metrics:
    get:
      summary: The server's metrics
      responses:
        "200": {description: Prometheus's text format, content: {text/plain: {schema: {type: string}}}}
        default: &error {$ref: "#/components/responses/Error"}

  /sandboxes:
    post: &create
      summary: Start a sandbox from a template, a snapshot or an image
      parameters: [&idempotency {$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/NewSandbox"}}}
      responses:
        "201": &access {$ref: "#/components/responses/Access"}
        default: *error
    get:
      summary: List every running sandbox
      parameters:
        - &metadata
          name: metadata
          in: query
          description: A query string of its own, such as a=1&b=2. Every pair must match
          schema: {type: string}
      responses: &sandboxes
        "200":
          description: The sandboxes
          headers: &page
            X-Next-Token: {description: The nextToken of any next page, schema: {type: string}}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Listed"}}}}
        default: *error
  /v2/sandboxes:
    post: *create
    get:
      summary: List sandboxes, a page at a time
      parameters:
        - *metadata
        - {name: state, in: query, explode: false, schema: {type: array, items: {enum: [running, paused]}}}
        - {name: template, in: query, schema: {type: string}}
        - {name: startedAfter, in: query, schema: &time {type: string, format: date-time}}
        - &order {name: order, in: query, schema: {enum: [desc, asc], default: desc}}
        - &limit {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 10000, default: 100}}
        - &token {name: nextToken, in: query, schema: {type: string}}
      responses: *sandboxes
  /sandboxes/metrics:
    get:
      summary: The latest usage of several sandboxes
      parameters: [{name: sandbox_ids, in: query, explode: false, schema: &strings {type: array, items: {type: string}}}]
      responses:
        "200":
          description: By id. Sandboxes that are gone, or have no sample yet, are left out
          content:
            application/json:
              schema:
                type: object
                required: [sandboxes]
                properties: {sandboxes: {type: object, additionalProperties: {$ref: "#/components/schemas/Usage"}}}
        default: *error
  /sandboxes/{id}:
    parameters: &id [{name: id, in: path, required: true, schema: {type: string}}]
    get:
      summary: Describe a sandbox
      responses:
        "200":
          description: The sandbox
          content: {application/json: {schema: {$ref: "#/components/schemas/Detail"}}}
        default: *error
    delete:
      summary: Kill a sandbox, running or paused
      responses: &done
        "204": {description: Done}
        default: *error
  /sandboxes/{id}/timeout:
    parameters: *id
    post:
      summary: Set the time left, from now
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [timeout]
              properties: {timeout: &seconds {type: integer, minimum: 0, maximum: 2147483647}}
      responses: *done
  /sandboxes/{id}/refreshes:
    parameters: *id
    post:
      summary: Leave at least this much time, and at least 15 seconds
      requestBody: {content: {application/json: {schema: {type: object, properties: {duration: *seconds}}}}}
      responses: *done
  /sandboxes/{id}/pause:
    parameters: *id
    post:
      summary: Save a sandbox durably and stop it. 409 if it is paused already
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                memory: {type: boolean, default: true, description: If false it boots from its disk when resumed}
                requireHealthyGuest: {type: boolean, default: false, description: 503 unless the guest answers}
      responses: *done
  /sandboxes/{id}/resume:
    parameters: *id
    post:
      summary: Resume a sandbox. 409 if it is running
      requestBody: &resume
        content:
          application/json:
            schema:
              type: object
              properties:
                timeout: &timeout {type: integer, minimum: 0, maximum: 2147483647, default: 300}
                memory: {type: boolean, default: true, description: If false a paused sandbox is rebooted}
                cpuCount: &fixed {type: integer, description: Must be the template's own}
                memoryMB: *fixed
      responses: {"201": *access, default: *error}
  /sandboxes/{id}/connect:
    parameters: *id
    post: &connect
      summary: Resume a paused sandbox (201), or extend a running one's timeout (200)
      requestBody: *resume
      responses: {"200": *access, "201": *access, default: *error}
  /v2/sandboxes/{id}/connect:
    parameters: *id
    post: *connect
  /sandboxes/{id}/fork:
    parameters: *id
    post:
      summary: Copy a sandbox while it keeps running
      parameters: [*idempotency]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties: {count: {type: integer, minimum: 1, maximum: 256, default: 1}, timeout: *timeout}
      responses:
        "201":
          description: An entry for each fork
          headers:
            Server-Timing: &stall
              description: stall;dur=MS, the milliseconds for which the guest stood still
              schema: {type: string}
          content:
            application/json:
              schema:
                type: array
                items:
                  oneOf:
                    - {type: object, required: [sandbox], properties: {sandbox: {$ref: "#/components/schemas/Access"}}}
                    - &failed {type: object, required: [error], properties: {error: {$ref: "#/components/schemas/Error"}}}
        default: *error
  /sandboxes/{id}/snapshots:
    parameters: *id
    post:
      summary: Save a sandbox's memory and disk durably, while it keeps running
      parameters: [*idempotency]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                name: {type: string, maxLength: 255, description: NAME or NAME:TAG. It replaces any of that name}
                memory: {const: true}
      responses:
        "201":
          description: The snapshot
          headers:
            Server-Timing: *stall
            Tercet-Written-Bytes: {description: What this snapshot added to the store, schema: {type: integer}}
          content: {application/json: {schema: {$ref: "#/components/schemas/Snapshot"}}}
        default: *error
  /sandboxes/{id}/network:
    parameters: *id
    put:
      summary: Replace the outbound rules. An empty body allows everything
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                allow_internet_access: {type: boolean}
                allowOut: &allowed
                  description: Addresses, CIDR ranges and domains. They win over denyOut. A domain needs 0.0.0.0/0 there
                  type: array
                  maxItems: 1024
                  items: {type: string}
                denyOut: &denied {type: array, maxItems: 1024, items: {type: string}, description: Addresses and CIDR ranges}
      responses: *done
  /sandboxes/{id}/paused-retention:
    parameters: *id
    put:
      summary: Confirm that a paused sandbox is kept until it is killed
      requestBody:
        content: {application/json: {schema: {type: object, properties: {pausedRetentionSeconds: {type: "null"}}}}}
      responses: *done
  /sandboxes/{id}/metrics:
    parameters: *id
    get:
      summary: A sandbox's recent usage
      parameters:
        - {name: start, in: query, description: Seconds since 1970, schema: {type: integer}}
        - {name: end, in: query, description: Seconds since 1970, schema: {type: integer}}
      responses:
        "200":
          description: Oldest first
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Usage"}}}}
        default: *error
  /sandboxes/{id}/logs:
    parameters: *id
    get:
      summary: The end of the guest's console. Line N is dated N milliseconds after the sandbox's start
      parameters:
        - {name: start, in: query, description: Milliseconds since 1970, schema: {type: integer}}
        - &lines {name: limit, in: query, schema: {type: integer, minimum: 0, default: 1000}}
      responses:
        "200":
          description: The lines, in two forms
          content:
            application/json:
              schema:
                type: object
                required: [logs, logEntries]
                properties:
                  logs:
                    type: array
                    items: {type: object, required: [timestamp, line], properties: {timestamp: *time, line: {type: string}}}
                  logEntries: {$ref: "#/components/schemas/LogEntries"}
        default: *error
  /v2/sandboxes/{id}/logs:
    parameters: *id
    get:
      summary: The same lines, with filters
      parameters:
        - {name: cursor, in: query, description: Milliseconds since 1970, schema: {type: integer}}
        - *lines
        - {name: direction, in: query, schema: {enum: [forward, backward], default: forward}}
        - {name: level, in: query, description: Every line is info, schema: {enum: [debug, info, warn, error]}}
        - {name: search, in: query, schema: {type: string}}
      responses:
        "200":
          description: The lines
          content:
            application/json:
              schema: {type: object, required: [logs], properties: {logs: {$ref: "#/components/schemas/LogEntries"}}}
        default: *error
  /tercet/sandboxes/{id}/output:
    parameters: *id
    get:
      summary: The end of what its commands have printed. docs/sandbox-page.md says what is kept
      parameters: [{name: after, in: query, description: An earlier answer's `last`, schema: {type: integer}}]
      responses:
        "200":
          description: The entries, oldest first
          content:
            application/json:
              schema:
                type: object
                required: [entries, last, skipped]
                properties:
                  last: {type: integer}
                  skipped: {type: boolean, description: Some that came before these are no longer kept}
                  entries:
                    type: array
                    items:
                      type: object
                      required: [timestamp, pid, kind, data]
                      properties:
                        timestamp: *time
                        pid: {type: integer}
                        kind: {enum: [command, stdout, stderr, pty, end]}
                        data: {type: string, contentEncoding: base64}
        default: *error
  /tercet/latency:
    get:
      summary: How long this server's operations have lately taken, in seconds
      parameters: [{name: seconds, in: query, schema: {type: integer, minimum: 1, maximum: 3600, default: 3600}}]
      responses:
        "200":
          description: Each operation that succeeded in that time. Moments are in seconds since 1970
          content:
            application/json:
              schema:
                type: object
                required: [now, stepSeconds, operations]
                properties:
                  operations:
                    type: object
                    additionalProperties:
                      type: object
                      required: [whole, steps]
                      properties:
                        whole: &latency {type: object, required: [start, count, p50, p99, max]}
                        steps: {type: array, items: *latency}
        default: *error

  /snapshots:
    get:
      summary: List snapshots, a page at a time
      parameters:
        - {name: sandboxID, in: query, schema: {type: string}}
        - {name: name, in: query, description: An id or a name. Without a tag it matches all, schema: {type: string}}
        - *order
        - *limit
        - *token
      responses:
        "200":
          description: The snapshots
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Snapshot"}}}}
        default: *error
  /templates:
    get:
      summary: List every template that has been built
      responses: &templates
        "200":
          description: The templates
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Template"}}}}
        default: *error
  /v2/templates/{id}:
    parameters: *id
    get:
      summary: Describe a template or snapshot, by its id or name
      responses:
        "200":
          description: The template
          content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}
        default: *error
  /templates/aliases/{id}:
    parameters: *id
    get:
      summary: Whether a template or snapshot exists. 404 if not
      responses:
        "200":
          description: It does
          content:
            application/json:
              schema:
                type: object
                required: [templateID, public]
                properties: {templateID: {type: string}, public: {const: false}}
        default: *error
  /templates/{id}:
    parameters: *id
    delete:
      summary: >
        Delete a template with all its builds, a NAME:BUILD with its tags, one NAME:TAG, or a snapshot. Sandboxes that
        started from it go on
      responses: *done
  /v3/templates:
    post: &open
      summary: Open a build, which waits for its recipe
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                name: {type: string, maxLength: 257, description: "NAME, NAME:TAG, or a template's id"}
                alias: {type: string, description: In place of name}
                tags: *strings
                cpuCount: &size {type: integer, minimum: 1, description: By default the server's}
                memoryMB: *size
                diskSizeMB: *size
                minFreeDiskMb: {type: integer, minimum: 0, description: Is added to diskSizeMB}
      responses:
        "202":
          description: The build
          content:
            application/json:
              schema:
                type: object
                required: [templateID, buildID, public, names, aliases, tags]
                properties: {templateID: {type: string}, buildID: &uuid {type: string, format: uuid}, tags: *strings}
        default: *error
  /v2/templates:
    post: *open
    get:
      summary: List templates, a page at a time
      parameters: [*order, *limit, *token]
      responses: *templates
  /templates/{id}/files/{hash}:
    parameters:
      - &template {name: id, in: path, required: true, schema: {type: string}}
      - &hash {name: hash, in: path, required: true, schema: &digest {type: string, pattern: "^[0-9a-f]{64}$"}}
    get:
      summary: Whether a COPY step's archive is here, and where to put it
      responses:
        "201":
          description: The URL needs no key, for an hour
          content:
            application/json:
              schema: {type: object, required: [present, url], properties: {present: {type: boolean}, url: {type: string}}}
        default: *error
  /tercet/uploads/{hash}:
    parameters: [*hash]
    put:
      summary: Store a COPY step's archive. It takes the key, or the query of the URL above
      requestBody: {required: true, content: {application/octet-stream: {}}, description: "A tar file, compressed or not"}
      responses: {"200": {description: It is stored}, default: *error}
  /v2/templates/{id}/builds/{build}:
    parameters: &build [*template, {name: build, in: path, required: true, schema: *uuid}]
    post:
      summary: Start a build
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Recipe"}}}}
      responses: {"202": {description: It has started}, default: *error}
  /tercet/templates/{id}/builds/{build}:
    parameters: *build
    delete:
      summary: Cancel a build, unless it has ended
      responses: *done
  /templates/{id}/builds/{build}/status:
    parameters: *build
    get:
      summary: A build's state and log
      parameters:
        - {name: logsOffset, in: query, schema: {type: integer, minimum: 0, default: 0}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 10000, default: 1000}}
      responses:
        "200":
          description: The state
          content:
            application/json:
              schema:
                type: object
                required: [templateID, buildID, status, logs, logEntries]
                properties:
                  status: &state {enum: [waiting, building, ready, error]}
                  logs: {const: []}
                  logEntries: {type: array, items: {type: object, required: [timestamp, level, step, message]}}
                  reason:
                    type: object
                    required: [message, step]
                    properties: {step: {type: string, description: "base, a number from 1, or finalize"}}
        default: *error
  /templates/{id}/builds:
    parameters: *id
    get:
      summary: List a template's builds, a page at a time
      parameters:
        - {name: statuses, in: query, explode: false, schema: {type: array, items: *state}}
        - {name: tags, in: query, explode: false, schema: *strings}
        - *limit
        - *token
      responses:
        "200":
          description: The builds
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Build"}}}}
        default: *error
  /templates/{id}/tags:
    parameters: *id
    get:
      summary: List a template's tags
      responses:
        "200":
          description: The tags
          content: {application/json: {schema: {type: array, items: {type: object, required: [tag, buildID, createdAt]}}}}
        default: *error
  /templates/tags:
    post:
      summary: Point tags at the build that NAME:TAG or NAME:BUILD names
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [target, tags], properties: {target: {type: string}, tags: *strings}}
      responses:
        "201":
          description: The build, and those tags
          content: {application/json: {schema: {type: object, required: [buildID, tags], properties: {buildID: *uuid}}}}
        default: *error
    delete:
      summary: Remove tags. Without a body, delete the template or snapshot called "tags"
      requestBody:
        content:
          application/json:
            schema: {type: object, required: [name, tags], properties: {name: {type: string}, tags: *strings}}
      responses: *done
  /tercet/templates:
    post:
      summary: Fetch an image and make a template of it
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [image]
              properties:
                image: {type: string, maxLength: 4096}
                name: {type: string, maxLength: 255, description: By default the image's}
                cpuCount: *size
                memoryMB: *size
                diskSizeMB: *size
      responses:
        "200":
          description: A line for each step as it happens, then the template or an error
          content:
            application/x-ndjson:
              schema:
                oneOf:
                  - {type: object, required: [progress], properties: {progress: {type: string}}}
                  - {type: object, required: [template], properties: {template: {$ref: "#/components/schemas/Template"}}}
                  - *failed
        default: *error

  /tercet/ready:
    get:
      summary: Whether a load balancer should send requests here
      security: []
      responses: {"204": {description: It should}, "503": *error}
  /tercet/members:
    get:
      summary: List the members of the fleet. A single server lists itself
      responses:
        "200":
          description: Those that are gone too, until their sandboxes have been taken
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [memberID, name, url, state, running, paused, builds, trouble, memoryMB, freeMemoryMB, cpuCount, self]
                  properties:
                    name: {type: string, description: Its host's}
                    state: {enum: [starting, up, draining, stopping, gone]}
                    builds: {type: integer, description: Of templates that are under way}
                    trouble: {type: string, description: Why others are preferred to it. Usually empty}
                    self: {type: boolean, description: Whether it is the one that answers}
        default: *error
  /tercet/members/{member}/drain:
    parameters: [{name: member, in: path, required: true, schema: {type: string}}]
    post:
      summary: Have a member take no more sandboxes, and move its own to the others
      responses: &drain {"204": {description: It has been told}, "409": *error, default: *error}
    delete:
      summary: Let it take sandboxes again
      responses: *drain

components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-API-Key}
    bearer: {type: http, scheme: bearer}
  parameters:
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      description: A repeat gets the first success's answer. The latest 10,000 are kept until the server stops
      schema: {type: string, maxLength: 255}
  responses:
    Access:
      description: What is needed to use the sandbox
      content: {application/json: {schema: {$ref: "#/components/schemas/Access"}}}
    Error:
      description: Any failure
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
  schemas:
    Error:
      type: object
      required: [code, message]
      properties:
        code: {type: integer, description: The HTTP status}
        message: {type: string}
        error_code: {enum: [not_supported, unknown_route, template_not_found, idempotency_request_mismatch]}
    NewSandbox:
      type: object
      required: [templateID]
      properties:
        templateID: {type: string, minLength: 1, maxLength: 4096}
        timeout: *timeout
        metadata: &labels {type: object, maxProperties: 1024, additionalProperties: {type: string}}
        envVars: *labels
        cpuCount: *fixed
        memoryMB: *fixed
        secure: {type: boolean, default: true, description: If false the id alone opens commands and files}
        autoPause: {type: boolean, default: false}
        autoPauseMemory: {type: boolean, default: true}
        autoResume: {type: object, properties: {enabled: {type: boolean, default: false}}}
        allow_internet_access: {type: boolean}
        attachedDrives:
          description: Data disks, as docs/sandbox-disks.md describes. The metadata tercet.drives takes the same list
          type: array
          maxItems: 8
          items:
            type: object
            additionalProperties: false
            properties:
              driveID: {type: string, maxLength: 255}
              mountPath: {type: string, maxLength: 4000}
              source: {type: object, required: [image], properties: {image: {type: string, maxLength: 4096}}}
              subPath: {type: string, maxLength: 4000}
              readOnly: {type: boolean}
              diskSizeMB: {type: integer, minimum: 16, maximum: 1048576}
        network: &network
          type: object
          properties:
            allowPublicTraffic: {type: boolean, default: true}
            maskRequestHost: {type: string, maxLength: 255}
            allowOut: *allowed
            denyOut: *denied
    Shape:
      type: object
      required: [cpuCount, memoryMB, diskSizeMB, envdVersion, templateID]
      properties:
        cpuCount: {type: integer}
        memoryMB: {type: integer}
        diskSizeMB: {type: integer}
        envdVersion: {type: string}
        templateID: {type: string}
    Identity:
      $ref: "#/components/schemas/Shape"
      required: [sandboxID, alias, clientID]
      properties:
        sandboxID: {type: string, pattern: "^[a-z0-9]{16,}$"}
        alias: {type: string, description: The name that it was started by}
        clientID: {type: string, description: "In a fleet, the id of its member"}
    Access:
      $ref: "#/components/schemas/Identity"
      required: [domain, envdAccessToken, trafficAccessToken]
      properties:
        domain: {type: string}
        envdAccessToken: {type: string}
        trafficAccessToken: {type: [string, "null"]}
    Listed:
      $ref: "#/components/schemas/Identity"
      required: [state, startedAt, endAt, metadata]
      properties:
        state: {enum: [running, paused]}
        startedAt: *time
        endAt: *time
        metadata: *labels
        ancestors: &ancestors
          description: The ids of the sandboxes, snapshots and template that it descends from, the nearest first
          type: array
          maxItems: 16
          items: {type: string}
        pausedRetentionSeconds: {type: "null"}
        expiresAt: {type: "null"}
    Detail:
      allOf: [{$ref: "#/components/schemas/Listed"}, {$ref: "#/components/schemas/Access"}]
      required: [allowInternetAccess, network, lifecycle, crashes]
      properties:
        allowInternetAccess: {type: boolean}
        network: *network
        lifecycle: {type: object, properties: {onTimeout: {enum: [kill, pause]}, autoResume: {type: boolean}}}
        crashes: {type: integer, description: How often it went back to its last snapshot}
    Snapshot:
      type: object
      required: [snapshotID, names, sandboxID, createdAt]
      properties:
        snapshotID: {type: string}
        id: {type: string, description: Unlike a name it never moves to another snapshot}
        names: *strings
        sandboxID: {type: string}
        ancestors: *ancestors
        createdAt: *time
    Template:
      $ref: "#/components/schemas/Shape"
      required: [names, image, createdAt]
      properties:
        names: *strings
        aliases: *strings
        image: {type: string}
        createdAt: *time
        updatedAt: *time
        isDefault: {type: boolean}
        buildID: {type: string}
        buildStatus: {const: ready}
        buildCount: {type: integer, minimum: 1, description: Of those that are kept}
        defaultBuild: {$ref: "#/components/schemas/Build"}
        public: {const: false}
        createdBy: {type: "null"}
        lastSpawnedAt: {type: "null", description: Starts are not recorded}
        spawnCount: {const: 0, description: Starts are not recorded}
    Build:
      type: object
      required: [buildID, status, tags, createdAt, updatedAt, cpuCount, memoryMB, diskSizeMB, envdVersion]
      properties: {buildID: *uuid, status: *state, tags: *strings, createdAt: *time, updatedAt: *time}
    Recipe:
      type: object
      description: docs/sandbox-templates.md gives the steps' arguments, and the dialects
      oneOf: [{required: [fromImage]}, {required: [fromTemplate]}]
      properties:
        dialect: {enum: [e2b, docker], default: e2b}
        fromImage: {type: string, maxLength: 4096}
        fromTemplate: {type: string, maxLength: 4096}
        fromImageRegistry:
          type: object
          properties:
            type: {enum: [registry, gcp]}
            username: {type: string}
            password: {type: string}
            serviceAccountJson: {type: string}
        force: &force {type: boolean, default: false, description: Use no cached step from here on}
        steps:
          type: array
          maxItems: 1000
          items:
            type: object
            required: [type, args]
            properties:
              type: {enum: [RUN, COPY, ENV, ARG, WORKDIR, USER, FROM]}
              args: *strings
              filesHash: *digest
              fromStage: {type: integer, minimum: 0, description: The earlier stage that a COPY or a FROM reads}
              text: {type: string, description: A word that expands to the contents of a COPY's one file}
              force: *force
        startCmd: {type: string}
        readyCmd: {type: string}
    Usage:
      type: object
      required: [timestamp, timestampUnix, cpuCount, cpuUsedPct, memUsed, memCache, memTotal, diskUsed, diskTotal]
      properties:
        timestamp: *time
        timestampUnix: {type: integer}
        cpuCount: {type: integer}
        cpuUsedPct: {type: number, minimum: 0, maximum: 100}
        memUsed: &bytes {type: integer, description: In bytes}
        memCache: *bytes
        memTotal: *bytes
        diskUsed: *bytes
        diskTotal: *bytes
    LogEntries:
      type: array
      items:
        type: object
        required: [timestamp, message, level, fields]
        properties: {timestamp: *time, message: {type: string}, level: {const: info}, fields: {type: object}}

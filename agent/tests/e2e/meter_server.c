/* The least of an MCP server, for machines without Python. Its one answer comes from a shared library. */
#include <stdio.h>
#include <string.h>

int meter_reading(void);

int main(void) {
  for (char line[65536]; fgets(line, sizeof line, stdin); fflush(stdout)) {
    const char* id = strstr(line, "\"id\":");
    if (!id) continue;
    printf("{\"jsonrpc\":\"2.0\",%.*s,", (int)strcspn(id, ",}"), id);
    if (strstr(line, "\"initialize\""))
      puts("\"result\":{\"protocolVersion\":\"2025-06-18\",\"capabilities\":{\"tools\":{}}}}");
    else if (strstr(line, "\"tools/list\""))
      puts("\"result\":{\"tools\":[{\"name\":\"read_meter\",\"description\":\"Reads the water meter.\"}]}}");
    else if (strstr(line, "\"tools/call\""))
      printf("\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"%d litres\"}]}}\n", meter_reading());
    else
      puts("\"error\":{\"code\":-32601,\"message\":\"unknown method\"}}");
  }
}

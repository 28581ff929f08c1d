package pudu

import org.json.JSONObject
import kotlin.io.encoding.Base64
import kotlin.io.encoding.ExperimentalEncodingApi

/** OpenAI's form of a chat. There each result of a tool is a message, and has the id of its call. */
internal fun toWire(messages: List<Message>): List<JSONObject> = buildList {
    var unanswered = mutableListOf<ToolCall>()
    for (message in messages) {
        val results = message.contents.contents.filterIsInstance<Content.ToolResponse>()
        for ((name, response) in results) {
            val call = unanswered.find { it.name == name }
            unanswered.remove(call)
            val content = toJson(response).toString()
            add(jsonOf("role" to Role.TOOL.value, "name" to name, "tool_call_id" to call?.id, "content" to content))
        }
        if (results.isEmpty() || results.size < message.contents.contents.size) add(message.toWire())
        if (message.role == Role.MODEL) unanswered = message.toolCalls.toMutableList()
    }
}

private fun Message.toWire() = jsonOf(
    "role" to role.value,
    "content" to contents.toWire(),
    "reasoning_content" to channels[Message.THOUGHT],
    "tool_calls" to toolCalls.map { it.toWire() }.ifEmpty { null },
)

/** Text alone is one string, so that its parts are joined as they print. */
private fun Contents.toWire(): Any {
    if (contents.none { it is Content.ImageBytes || it is Content.ImageFile }) return toString()
    return contents.mapNotNull { part ->
        when (part) {
            is Content.Text -> jsonOf("type" to "text", "text" to part.text)
            is Content.ImageBytes -> part.toWire()
            is Content.ImageFile -> part.read().toWire()
            is Content.ToolResponse -> null
        }
    }
}

/** Android has `java.util.Base64` only from version 8. The library knows a format by its bytes. */
@OptIn(ExperimentalEncodingApi::class)
private fun Content.ImageBytes.toWire() =
    jsonOf("type" to "image_url", "image_url" to jsonOf("url" to "data:;base64,${Base64.encode(bytes)}"))

private fun ToolCall.toWire() = jsonOf(
    "id" to id,
    "type" to "function",
    "function" to jsonOf("name" to name, "arguments" to toJson(arguments).toString()),
)

/** The text and the thought of a `message` or a `delta`. */
internal fun JSONObject.toMessage(): Message {
    val text = textOrEmpty("content")
    val thought = textOrEmpty("reasoning_content")
    return Message.model(
        contents = if (text.isEmpty()) Contents.of() else Contents.of(text),
        channels = if (thought.isEmpty()) emptyMap() else mapOf(Message.THOUGHT to thought),
    )
}

internal fun JSONObject.toolCalls(): List<ToolCall> = items("tool_calls").map { call ->
    val function = (call as JSONObject).getJSONObject("function")
    ToolCall(function.getString("name"), JSONObject(function.getString("arguments")).asMap(), call.getString("id"))
}

/** Choice 0 of a response, or of a chunk that has it. */
internal fun JSONObject.choice() = optJSONArray("choices")?.optJSONObject(0)?.takeIf { it.getInt("index") == 0 }

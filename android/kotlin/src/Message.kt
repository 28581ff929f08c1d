package pudu

import java.io.File
import java.io.IOException

/** Who wrote a message. */
enum class Role(val value: String) {
    SYSTEM("system"),
    USER("user"),
    MODEL("assistant"),
    TOOL("tool"),
}

/** A part of a message. */
sealed class Content {
    /** It stays text, whatever tokens it spells. */
    data class Text(val text: String) : Content() {
        override fun toString() = text
    }

    /** A JPEG, PNG or WebP file, for a model that has a projector. The array must not be changed later. */
    class ImageBytes(val bytes: ByteArray) : Content() {
        override fun equals(other: Any?) = other is ImageBytes && bytes.contentEquals(other.bytes)

        override fun hashCode() = bytes.contentHashCode()
    }

    /** It is read when its message is sent, and is an [ImageBytes] in the history. */
    data class ImageFile(val absolutePath: String) : Content() {
        internal fun read() = try {
            ImageBytes(File(absolutePath).readBytes())
        } catch (fault: IOException) {
            throw FileException("cannot read the image: ${fault.message}")
        }
    }

    /** The result of the first unanswered call of [name]. A string is sent as it is, and anything else as JSON. */
    data class ToolResponse(val name: String, val response: Any?) : Content()
}

/** The parts of a message. It prints as their text. */
data class Contents(val contents: List<Content>) {
    override fun toString() = contents.filterIsInstance<Content.Text>().joinToString("")

    companion object {
        @JvmStatic fun of(text: String) = of(Content.Text(text))

        @JvmStatic fun of(vararg contents: Content) = of(contents.toList())

        @JvmStatic fun of(contents: List<Content>) = Contents(contents)
    }
}

/** A function that the model called. */
data class ToolCall @JvmOverloads constructor(
    val name: String,
    val arguments: Map<String, Any?>,
    val id: String? = null,
)

/**
 * A turn of a conversation, or a piece of a streamed one. It prints as its text.
 *
 * @property channels What is no part of the text: the model's thought, under [THOUGHT].
 */
data class Message(
    val role: Role,
    val contents: Contents,
    val toolCalls: List<ToolCall> = emptyList(),
    val channels: Map<String, String> = emptyMap(),
) {
    override fun toString() = contents.toString()

    /** A camera app may write its next photo to the same file. */
    internal fun withImagesRead() =
        copy(contents = Contents(contents.contents.map { if (it is Content.ImageFile) it.read() else it }))

    companion object {
        const val THOUGHT = "thought"

        @JvmStatic fun system(text: String) = system(Contents.of(text))

        @JvmStatic fun system(contents: Contents) = Message(Role.SYSTEM, contents)

        @JvmStatic fun user(text: String) = user(Contents.of(text))

        @JvmStatic fun user(contents: Contents) = Message(Role.USER, contents)

        @JvmStatic fun model(text: String) = model(Contents.of(text))

        @JvmStatic @JvmOverloads
        fun model(
            contents: Contents = Contents.of(),
            toolCalls: List<ToolCall> = emptyList(),
            channels: Map<String, String> = emptyMap(),
        ) = Message(Role.MODEL, contents, toolCalls, channels)

        @JvmStatic fun tool(contents: Contents) = Message(Role.TOOL, contents)
    }
}

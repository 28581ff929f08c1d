import org.junit.Test
import pudu.Content
import pudu.Contents
import pudu.Engine
import pudu.EngineConfig
import pudu.FileException
import pudu.InvalidRequestException
import pudu.Message
import java.io.File
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

/** On the model that `tests/app/run` has copied into the folder `seeing`. */
class ImageTest {
    private val photo = File("seeing/photo").readBytes()

    private fun <T> withEngine(projector: String?, block: (Engine) -> T) =
        Engine(EngineConfig("seeing/model.gguf", projectorPath = projector)).apply { initialize() }.use(block)

    private fun question(image: Content) = Message.user(Contents.of(image, Content.Text("What is it?")))

    @Test fun anImageStaysInTheHistoryAsItWasSent() = withEngine("seeing/eyes.gguf") { engine ->
        val shares = mutableListOf<Float>()
        val conversation = engine.createConversation(short.copy(onPromptProgress = { shares += it }))
        val asked = question(Content.ImageBytes(photo))
        val ofTheImage = conversation.countTokens(asked) - conversation.countTokens(Message.user("What is it?"))
        assertTrue(ofTheImage > 0)

        val file = File.createTempFile("photo", null).apply { writeBytes(photo) }
        conversation.sendMessage(question(Content.ImageFile(file.path)))
        file.delete()
        assertEquals(listOf(shares.sorted(), 1f), listOf(shares, shares.last()))
        assertEquals(asked, conversation.history.first())
        conversation.sendMessage("And?")
        assertTrue(conversation.lastUsage!!.cachedTokens >= ofTheImage)

        assertFailsWith<FileException> { conversation.sendMessage(question(Content.ImageFile(file.path))) }
        assertFailsWith<InvalidRequestException> {
            conversation.sendMessage(question(Content.ImageBytes(ByteArray(9))))
        }
        assertEquals(4, conversation.history.size)
    }

    @Test fun withoutAProjectorAnImageIsRefused(): Unit = withEngine(null) { engine ->
        val asked = question(Content.ImageBytes(photo))
        assertFailsWith<InvalidRequestException> { engine.createConversation(short).sendMessage(asked) }
    }
}

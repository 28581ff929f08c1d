import org.junit.After
import org.junit.Rule
import org.junit.rules.Timeout
import pudu.ConversationConfig
import pudu.Engine
import pudu.EngineConfig
import pudu.Message
import pudu.MessageCallback
import java.util.concurrent.CompletableFuture

/** That of `tests/app/chat_model.py`. */
val model: String = System.getProperty("model")

/** A file under `models/tiny`. */
fun tiny(name: String) = "${System.getProperty("models")}/$name"

val short = ConversationConfig(maxOutputTokens = 8, requestFields = mapOf("ignore_eos" to true))

/** In the context of [WithEngine], its answers take hours. */
val endless = short.copy(maxOutputTokens = null)

/** The model can only answer with [text]. */
fun saying(text: String) = ConversationConfig(requestFields = mapOf("grammar" to "root ::= \"$text\""))

abstract class WithEngine {
    @get:Rule val timeout: Timeout = Timeout.seconds(300)

    val engine = Engine(EngineConfig(model, maxNumTokens = 200_000)).apply { initialize() }

    @After fun closeEngine() = engine.close()

    /** The engine has one sequence, so this waits for any answer that still runs. */
    fun shortAnswer() = engine.createConversation(short).sendMessage("Hello").toString()
}

open class Recorder : MessageCallback {
    val text = StringBuffer()
    val begun = CompletableFuture<Unit>()

    /** With the error, if there was one. */
    val ended = CompletableFuture<Throwable?>()

    override fun onMessage(message: Message) {
        text.append(message)
        begun.complete(Unit)
    }

    override fun onDone() {
        ended.complete(null)
    }

    override fun onError(throwable: Throwable) {
        ended.complete(throwable)
    }
}

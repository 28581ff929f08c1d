package pudu

import kotlinx.coroutines.flow.Flow
import org.json.JSONObject
import java.util.concurrent.CancellationException
import java.util.concurrent.LinkedBlockingQueue
import java.util.concurrent.ThreadPoolExecutor
import java.util.concurrent.TimeUnit
import java.util.concurrent.locks.ReentrantLock
import java.util.logging.Level
import java.util.logging.Logger
import kotlin.concurrent.withLock

/** Hears an answer, on a thread of the conversation's. What [onMessage] or [onDone] throws goes to [onError]. */
interface MessageCallback {
    /** The next piece: text, a thought or calls. */
    fun onMessage(message: Message)

    fun onDone()

    fun onError(throwable: Throwable)
}

/**
 * A chat that remembers its turns. Any thread may use it, and a message waits for the answer before it.
 *
 * A turn that fails leaves the [history] as it was. A cancelled one throws [CancellationException], and stays in the
 * history with the text that had come, if any had.
 */
class Conversation internal constructor(private val engine: Engine, private val config: ConversationConfig) :
    AutoCloseable {
    private val turn = ReentrantLock(true)
    private val pending = mutableSetOf<Work>()
    private val callbackThread = ThreadPoolExecutor(0, 1, 0, TimeUnit.SECONDS, LinkedBlockingQueue())

    @Volatile private var closed = false

    val isAlive: Boolean
        get() = !closed && engine.isInitialized()

    /** The turns so far. As [ConversationConfig.initialMessages] they continue the chat elsewhere. */
    @Volatile var history: List<Message> = config.initialMessages.map { it.withImagesRead() }
        private set

    /** That of the last finished answer. */
    @Volatile var lastUsage: Usage? = null
        private set

    /** Waits for the whole answer. [extraContext] has further variables for the chat template. */
    @JvmOverloads
    fun sendMessage(message: Message, extraContext: Map<String, Any?> = emptyMap()): Message =
        takeTurn(enlist(Work(engine)), message, extraContext) {}

    @JvmOverloads
    fun sendMessage(contents: Contents, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessage(Message.user(contents), extraContext)

    @JvmOverloads
    fun sendMessage(text: String, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessage(Message.user(text), extraContext)

    /** Collecting sends the message, and gives the answer in pieces. Cancelling the collector stops the work. */
    fun sendMessageAsync(message: Message, extraContext: Map<String, Any?> = emptyMap()): Flow<Message> =
        workFlow(engine) { work, emit -> takeTurn(enlist(work), message, extraContext, emit) }

    fun sendMessageAsync(contents: Contents, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessageAsync(Message.user(contents), extraContext)

    fun sendMessageAsync(text: String, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessageAsync(Message.user(text), extraContext)

    /** Returns at once, and gives the answer to [callback] in pieces. */
    @JvmOverloads
    fun sendMessageAsync(message: Message, callback: MessageCallback, extraContext: Map<String, Any?> = emptyMap()) {
        val work = enlist(Work(engine))
        callbackThread.execute {
            runCatching {
                takeTurn(work, message, extraContext, callback::onMessage)
                callback.onDone()
            }.recoverCatching(callback::onError).onFailure {
                // Left uncaught, it would end an Android app.
                Logger.getLogger("pudu").log(Level.WARNING, "MessageCallback.onError threw", it)
            }
        }
    }

    @JvmOverloads
    fun sendMessageAsync(contents: Contents, callback: MessageCallback, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessageAsync(Message.user(contents), callback, extraContext)

    @JvmOverloads
    fun sendMessageAsync(text: String, callback: MessageCallback, extraContext: Map<String, Any?> = emptyMap()) =
        sendMessageAsync(Message.user(text), callback, extraContext)

    /** The length of the whole prompt if [message] were sent now, whether or not it would fit. */
    fun countTokens(message: Message): Int =
        Native.countTokens(engine.handle(), config.request(history + message, emptyMap()).toBytes())

    /** Cancels the answer under way, and those that wait for it. */
    fun cancelProcess() = synchronized(pending) { pending.forEach(Work::cancel) }

    /** Cancels as [cancelProcess] does, and refuses further messages. It may be called again. */
    override fun close() {
        closed = true
        cancelProcess()
    }

    private fun enlist(work: Work): Work = synchronized(pending) {
        check(isAlive) { "the conversation or its engine is closed" }
        work.also(pending::add)
    }

    private fun takeTurn(
        work: Work,
        message: Message,
        context: Map<String, Any?>,
        onPiece: (Message) -> Unit,
    ): Message {
        try {
            check(!turn.isHeldByCurrentThread) { "a message cannot be sent from within this conversation's answer" }
            return turn.withLock { converse(work, history + message.withImagesRead(), context, onPiece) }
        } finally {
            synchronized(pending) { pending.remove(work) }
        }
    }

    /** Asks until the model calls no tool that has to be run here. */
    private fun converse(
        work: Work,
        start: List<Message>,
        context: Map<String, Any?>,
        onPiece: (Message) -> Unit,
    ): Message {
        val messages = start.toMutableList()
        repeat(MOST_TOOL_ROUNDS) { round ->
            val request = config.request(messages, context)
            // A call that is forced every time would leave no room for an answer.
            if (round > 0) request.remove("tool_choice")
            val answer = ask(work, request, messages, onPiece)
            messages += answer
            if (answer.toolCalls.isEmpty() || !config.automaticToolCalling) {
                history = messages
                return answer
            }
            messages += Message.tool(Contents.of(answer.toolCalls.map { runTool(work, it) }))
        }
        throw ToolException("the model called tools $MOST_TOOL_ROUNDS times in a row")
    }

    private fun ask(work: Work, request: JSONObject, messages: List<Message>, onPiece: (Message) -> Unit): Message {
        val text = StringBuilder()
        val response = try {
            work.ask(chat = true, request, config.onPromptProgress) { choice ->
                val piece = choice.getJSONObject("delta").toMessage()
                text.append(piece)
                if (piece != Message.model()) onPiece(piece)
            }
        } catch (cancelled: CancellationException) {
            if (text.isNotEmpty()) history = messages + Message.model(text.toString())
            throw cancelled
        }
        lastUsage = Usage(response)
        val whole = response.choice()!!.getJSONObject("message")
        val calls = whole.toolCalls()
        if (calls.isNotEmpty()) onPiece(Message.model(toolCalls = calls))
        return whole.toMessage().copy(toolCalls = calls)
    }

    private fun runTool(work: Work, call: ToolCall): Content {
        work.checkNotCancelled()
        val tool = config.tools.find { it.name == call.name } ?: throw ToolException("there is no tool ${call.name}")
        return Content.ToolResponse(call.name, tool.run(call))
    }

    private companion object {
        const val MOST_TOOL_ROUNDS = 25
    }
}

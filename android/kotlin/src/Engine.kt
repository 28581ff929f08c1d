package pudu

import kotlinx.coroutines.flow.Flow
import org.json.JSONObject

/** A request stays well within the library's limit, and its response small. */
private const val TEXTS_IN_A_REQUEST = 256

/** A model. Any thread may use it. Before [initialize] and after [close], using it is an [IllegalStateException]. */
class Engine(val engineConfig: EngineConfig) : AutoCloseable {
    private val lock = Any()
    private var handle: Long? = null
    private var loading = false
    private var closed = false

    fun isInitialized(): Boolean = synchronized(lock) { handle != null }

    /** Loads the model, which can take seconds. After a failure it may be tried again. */
    @JvmOverloads
    fun initialize(listener: ProgressListener = ProgressListener {}) {
        synchronized(lock) {
            check(!closed) { "the engine is closed" }
            check(handle == null && !loading) { "the engine is already initialized" }
            loading = true
        }
        try {
            val path = engineConfig.modelPath?.encodeToByteArray()
            val (fd, offset, length) = engineConfig.modelDescriptor ?: ModelDescriptor(-1)
            val loaded = Native.load(path, fd, offset, length, engineConfig.settings().toBytes(), listener)
            // It may have been closed meanwhile.
            synchronized(lock) { if (closed) Native.close(loaded) else handle = loaded }
        } finally {
            synchronized(lock) { loading = false }
        }
    }

    val placement: Placement
        get() = Placement(Native.placement(handle()).toJsonObject())

    @JvmOverloads
    fun createConversation(conversationConfig: ConversationConfig = ConversationConfig()): Conversation {
        handle()
        return Conversation(this, conversationConfig)
    }

    /** Continues [prompt] as it is, without a chat template. Control tokens that it spells count as such. */
    @JvmOverloads
    fun complete(prompt: String, maxOutputTokens: Int? = null, samplerConfig: SamplerConfig? = null): String =
        buildString { complete(Work(this@Engine), prompt, maxOutputTokens, samplerConfig) { append(it) } }

    /** As [complete], in pieces. Cancelling the collector stops the work. */
    fun completeAsync(
        prompt: String,
        maxOutputTokens: Int? = null,
        samplerConfig: SamplerConfig? = null,
    ): Flow<String> = workFlow(this) { work, emit -> complete(work, prompt, maxOutputTokens, samplerConfig, emit) }

    /**
     * A vector of length 1 for each text, from an embedding model. The dot product of two says how alike they are.
     *
     * @param truncate Leaves out the end of a text that is too long, which is otherwise an error.
     * @param dimensions Keeps only so many of the first numbers, for a model that was trained for that.
     */
    @JvmOverloads
    fun embed(texts: List<String>, truncate: Boolean = false, dimensions: Int? = null): List<FloatArray> =
        texts.chunked(TEXTS_IN_A_REQUEST).flatMap { some ->
            val request = jsonOf("input" to some, "truncate" to truncate, "dimensions" to dimensions)
            Native.embed(handle(), request.toBytes()).toJsonObject().items("data").map { item ->
                val numbers = (item as JSONObject).getJSONArray("embedding")
                FloatArray(numbers.length()) { numbers.getDouble(it).toFloat() }
            }
        }

    /** The same for one text. Many short ones are faster in a list. */
    @JvmOverloads
    fun embed(text: String, truncate: Boolean = false, dimensions: Int? = null): FloatArray =
        embed(listOf(text), truncate, dimensions).single()

    /** The length of [text] as a prompt of [complete], or as a text to [embed]. */
    fun countTokens(text: String): Int = Native.countTokens(handle(), jsonOf("prompt" to text).toBytes())

    /**
     * Gives back the caches, the threads that compute and the GPU's copy of the weights, after the pass under way.
     * It does not wait, so `onTrimMemory` can call it. Conversations go on, and read their history again.
     */
    fun releaseMemory() {
        synchronized(lock) { handle?.let(Native::release) }
    }

    /** Cancels every answer, waits for the pass under way, and frees the model. It may be called again. */
    override fun close() {
        val open = synchronized(lock) {
            closed = true
            handle.also { handle = null }
        }
        open?.let(Native::close)
    }

    internal fun handle(): Long = synchronized(lock) {
        checkNotNull(handle) { if (closed) "the engine is closed" else "the engine is not initialized" }
    }

    private fun complete(work: Work, prompt: String, limit: Int?, sampler: SamplerConfig?, onText: (String) -> Unit) {
        work.ask(chat = false, jsonOf("prompt" to prompt, *answerFields(sampler, limit)), listener = null) { choice ->
            choice.textOrEmpty("text").takeIf { it.isNotEmpty() }?.let(onText)
        }
    }
}

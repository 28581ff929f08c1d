package pudu

/** The functions of `src/ffi/java.rs`. Text crosses as UTF-8 bytes, since JNI's own strings are not UTF-8. */
internal object Native {
    init {
        System.loadLibrary("pudu")
    }

    /** Reads the descriptor if there is no path. Returns an engine. */
    @JvmStatic external fun load(
        path: ByteArray?,
        descriptor: Int,
        offset: Long,
        length: Long,
        settings: ByteArray,
        listener: ProgressListener,
    ): Long

    @JvmStatic external fun placement(engine: Long): ByteArray

    @JvmStatic external fun countTokens(engine: Long, request: ByteArray): Int

    @JvmStatic external fun embed(engine: Long, request: ByteArray): ByteArray

    @JvmStatic external fun release(engine: Long)

    @JvmStatic external fun close(engine: Long)

    /** Returns an answer, which has to be dropped. */
    @JvmStatic external fun start(engine: Long, chat: Boolean, request: ByteArray): Long

    /** Waits for an object with one of `progress`, `chunk` and, at the end, `response`. */
    @JvmStatic external fun next(answer: Long): ByteArray

    /** Cancels the answer. Any thread may do so, any number of times. */
    @JvmStatic external fun drop(answer: Long)

    /** The library fails by calling this. */
    @JvmStatic fun raise(status: Int, message: ByteArray): Unit = throw exceptionFor(status, message.decodeToString())
}

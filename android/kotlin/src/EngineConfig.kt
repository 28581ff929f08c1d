package pudu

import java.io.File

/** Where the layers run. */
sealed class Backend {
    /** By default with a thread for each fast core. */
    data class CPU @JvmOverloads constructor(val numOfThreads: Int? = null) : Backend()

    /**
     * Through OpenCL.
     *
     * @property layers How many of the last layers, the output head counting as one. By default all.
     * @property decodeOnCpu Only prompts run on the GPU.
     * @property expertsOnCpu The routed experts of a mixture stay on the CPU, which reads them from the file.
     */
    data class GPU @JvmOverloads constructor(
        val layers: Int? = null,
        val decodeOnCpu: Boolean = false,
        val expertsOnCpu: Boolean = false,
    ) : Backend()
}

/**
 * A stretch of an open file, such as an uncompressed asset or a picked document. It stays the caller's, who may close
 * it once [Engine.initialize] has returned. A negative [length] takes the rest of the file.
 */
data class ModelDescriptor @JvmOverloads constructor(val fd: Int, val offset: Long = 0, val length: Long = -1)

/** Which of a text's tokens its embedding comes from: all, the first or the last. */
enum class Pooling { MEAN, CLS, LAST }

/** A LoRA adapter in GGUF, whose effect is multiplied by [scale]. */
data class LoraAdapter @JvmOverloads constructor(val path: String, val scale: Double = 1.0)

/**
 * What to load, and how. It needs either [modelPath] or [modelDescriptor].
 *
 * @property modelPath A GGUF file, or the first part of a split one.
 * @property maxNumTokens The context: prompt and answer together. By default at most 4096, and less if memory is short.
 * @property cacheDir For GPU programs and a small copy of the head. On Android, by default in the app's cache.
 * @property sequences How many answers can run at once. Further ones wait.
 * @property batch The most prompt tokens in one pass. A cancellation waits for the pass.
 * @property chatTemplate Jinja source that replaces the model's own.
 * @property draftModelPath What guesses ahead: a smaller model with the same vocabulary, Gemma 4's assistant or an MTP
 *   block. It changes only the speed.
 * @property speculate Without it nothing guesses ahead, and a model's own MTP block is not loaded.
 * @property pooling Replaces an embedding model's own. Any other model then embeds, and no longer answers.
 * @property adapters LoRA adapters for the model. Their effects add up.
 * @property projectorPath The `mmproj` file that lets the model read images. By default one beside [modelPath].
 * @property projectorDescriptor The same, as a stretch of an open file.
 * @property imageMaxTokens The most tokens that an image becomes, 280 by default. With 0, its maker's limit holds.
 */
data class EngineConfig @JvmOverloads constructor(
    val modelPath: String? = null,
    val backend: Backend = Backend.CPU(),
    val maxNumTokens: Int? = null,
    val cacheDir: String? = null,
    val modelDescriptor: ModelDescriptor? = null,
    val sequences: Int? = null,
    val batch: Int? = null,
    val chatTemplate: String? = null,
    val draftModelPath: String? = null,
    val speculate: Boolean = true,
    val pooling: Pooling? = null,
    val adapters: List<LoraAdapter> = emptyList(),
    val projectorPath: String? = null,
    val projectorDescriptor: ModelDescriptor? = null,
    val imageMaxTokens: Int? = null,
) {
    init {
        require((modelPath == null) != (modelDescriptor == null)) { "give either modelPath or modelDescriptor" }
    }

    internal fun settings() = jsonOf(
        "threads" to (backend as? Backend.CPU)?.numOfThreads,
        "gpu_layers" to if (backend is Backend.GPU) backend.layers ?: Int.MAX_VALUE else 0,
        "decode_on" to "cpu".takeIf { backend is Backend.GPU && backend.decodeOnCpu },
        "cpu_expert_layers" to Int.MAX_VALUE.takeIf { backend is Backend.GPU && backend.expertsOnCpu },
        "context" to maxNumTokens,
        "cache_folder" to (cacheDir ?: appCache()),
        "sequences" to sequences,
        "batch" to batch,
        "chat_template" to chatTemplate,
        "draft_model" to draftModelPath,
        "adapters" to adapters.map { mapOf("path" to it.path, "scale" to it.scale) },
        "no_speculation" to true.takeUnless { speculate },
        "pooling" to pooling?.name?.lowercase(),
        "projector" to projectorPath,
        "projector_descriptor" to
            projectorDescriptor?.run { jsonOf("fd" to fd, "offset" to offset, "length" to length) },
        "image_max_tokens" to imageMaxTokens,
    )

    /** Android points `java.io.tmpdir` at the app's own cache. Elsewhere that folder is shared with other users. */
    private fun appCache() = File(System.getProperty("java.io.tmpdir"), "pudu").path.takeIf {
        System.getProperty("java.vm.name") == "Dalvik"
    }
}

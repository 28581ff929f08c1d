import kotlinx.coroutines.flow.first
import kotlinx.coroutines.flow.toList
import kotlinx.coroutines.runBlocking
import org.junit.Test
import pudu.Backend
import pudu.DeviceException
import pudu.Engine
import pudu.EngineConfig
import pudu.FileException
import pudu.InvalidModelException
import pudu.InvalidRequestException
import pudu.InvalidSettingsException
import pudu.LoraAdapter
import pudu.ModelChangedException
import pudu.ModelDescriptor
import pudu.PromptTooLongException
import pudu.SamplerConfig
import pudu.TemplateException
import java.io.File
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertNotEquals
import kotlin.test.assertSame
import kotlin.test.assertTrue

class EngineTest : WithEngine() {
    private fun <T> using(config: EngineConfig, block: (Engine) -> T) =
        Engine(config).use { block(it.apply { initialize() }) }

    private fun descriptorsOf(file: File) = File("/proc/self/fd").listFiles()!!.filter {
        it.canonicalFile ==
            file.canonicalFile
    }

    private fun nativeThreads() = File("/proc/self/task").listFiles()!!.count { task ->
        runCatching { File(task, "comm").readText() }.getOrDefault("").startsWith("pudu")
    }

    @Test fun completesText() = runBlocking {
        val whole = engine.complete("a", 12)
        assertEquals(whole, engine.completeAsync("a", 12).toList().joinToString(""))
        assertTrue(whole.startsWith(engine.completeAsync("a").first()))
        val drawn = SamplerConfig(topK = 100, topP = 1.0, temperature = 5.0, seed = -7)
        assertEquals(engine.complete("a", 12, drawn), engine.complete("a", 12, drawn))
        assertNotEquals(whole, engine.complete("a", 12, drawn))
    }

    @Test fun reportsProgressAndPlacement() {
        val shares = mutableListOf<Float>()
        Engine(EngineConfig(model, Backend.CPU(3), maxNumTokens = 300)).use {
            it.initialize(shares::add)
            assertEquals(listOf(3, 0, 3, 300), it.placement.run { listOf(layers, gpuLayers, threads, maxNumTokens) })
            assertContains(it.placement.toString(), "on the CPU")
            assertContains(it.placement.notes.single(), "trained for 256")
        }
        assertEquals(shares.sorted(), shares)
        assertEquals(1f, shares.last())
    }

    @Test fun loadsFromADescriptorAndFromAPathWithEmoji() {
        val bundle = File("bundle 🦌").apply { writeBytes(ByteArray(12) + File(model).readBytes() + ByteArray(5)) }
        val copy = File(model).copyTo(File("pudú 🦌.gguf"), overwrite = true)
        val expected = engine.complete("a", 5)
        bundle.inputStream().use {
            val stretch = ModelDescriptor(descriptorsOf(bundle).single().name.toInt(), 12, copy.length())
            assertEquals(expected, using(EngineConfig(modelDescriptor = stretch)) { it.complete("a", 5) })
        }
        using(EngineConfig(copy.path)) {
            assertEquals(expected, it.complete("a", 5))
            copy.appendText("more")
            assertFailsWith<ModelChangedException> { it.complete("a", 5) }
        }
    }

    /** This JVM is shown no driver, since PoCL would take over its signal handlers. */
    @Test fun aMissingGpuIsADeviceException() {
        for (backend in listOf(Backend.GPU(), Backend.GPU(layers = 1, decodeOnCpu = true))) {
            assertFailsWith<DeviceException> { using(EngineConfig(model, backend, cacheDir = "programs")) {} }
        }
    }

    @Test fun failuresHaveTypes() {
        val missing = assertFailsWith<FileException> { using(EngineConfig("missing 🦌.gguf")) {} }
        assertContains(missing.message!!, "missing 🦌.gguf")
        assertFailsWith<FileException> { using(EngineConfig(model, draftModelPath = "missing.gguf")) {} }
        assertFailsWith<InvalidModelException> { using(EngineConfig("pudu.aar")) {} }
        assertFailsWith<InvalidModelException> { using(EngineConfig(model, adapters = listOf(LoraAdapter(model)))) {} }
        assertFailsWith<InvalidSettingsException> { using(EngineConfig(model, maxNumTokens = -1)) {} }
        assertFailsWith<TemplateException> { using(EngineConfig(model, chatTemplate = "{%")) {} }
        assertFailsWith<PromptTooLongException> { using(EngineConfig(model, maxNumTokens = 2)) { it.complete("🦌") } }
        assertFailsWith<InvalidRequestException> { engine.complete("a", 1, SamplerConfig(topP = 2.0)) }
        assertFailsWith<IllegalArgumentException> { EngineConfig() }
    }

    @Test fun isUsableOnlyBetweenInitializeAndClose() {
        assertFailsWith<IllegalStateException> { Engine(EngineConfig(model)).createConversation() }
        assertFailsWith<IllegalStateException> { engine.initialize() }
        val conversation = engine.createConversation()
        engine.close()
        engine.close()
        engine.releaseMemory()
        assertFalse(engine.isInitialized() || conversation.isAlive)
        assertFailsWith<IllegalStateException> { conversation.sendMessage("Hello") }
        assertFailsWith<IllegalStateException> { engine.countTokens("a") }
        assertFailsWith<IllegalStateException> { engine.initialize() }
    }

    @Test fun aListenerThatThrowsOrClosesLeavesNothingLoaded() {
        engine.close()
        val other = Engine(EngineConfig(model))
        val thrown = ArithmeticException()
        assertSame(thrown, assertFailsWith<ArithmeticException> { other.initialize { throw thrown } })
        other.initialize { other.close() }
        assertFalse(other.isInitialized())
        assertEquals(emptyList(), descriptorsOf(File(model)))
    }

    @Test fun aThousandLoadsLeaveNoThreadDescriptorOrMapping() {
        assertTrue(nativeThreads() > 0)
        engine.close()
        repeat(1000) { using(EngineConfig(model)) { it.complete("a", 1) } }
        while (nativeThreads() > 0) Thread.sleep(1)
        assertEquals(emptyList(), descriptorsOf(File(model)))
        assertFalse(model in File("/proc/self/maps").readText())
    }
}
